"""Tell the user of each compilation, and of each that fails."""

from dynaxla.compiler import records
from dynaxla.compiler.records import ExecutableRecord, GraphRecord, SegmentRecord
from dynaxla.compiler.service import Values
from dynaxla.diagnostics import recompiles, repro
from dynaxla.errors import CompilationError
from dynaxla.ir.plan import Graph, Segment, Sizing


class Reporter:
    def __init__(self, graph: GraphRecord) -> None:
        self.graph = graph

    def built(self, segment: SegmentRecord, new: ExecutableRecord, values: Values) -> None:
        recompiles.note_executable(self.graph, segment, new, values)
        records.announce(self.graph)

    def failed(
        self, error: CompilationError, segment: Segment, values: Values, sizing: Sizing
    ) -> None:
        whole = Graph(segment.inputs, segment.nodes, segment.outputs)
        repro.attach(error, repro.Case(whole, values, dict(sizing.capacities)), self.graph.options)
