"""The gradients of attention. One task does a whole head, so that it alone adds to its keys'."""

from dataclasses import dataclass

from dynaxla.kernels import vectors
from dynaxla.kernels.attention import heads
from dynaxla.kernels.attention.blocks import SPARE, Block, BlockKernel, tile_of
from dynaxla.kernels.attention.heads import Head, Operands, Sizes
from dynaxla.kernels.code import Code, Int, Pointer, f32, zeros

_MOST_VECTORS = 5


@dataclass(frozen=True)
class Backward(BlockKernel):
    """Further operands are the output's gradient, and [batch, queries, heads, 2] floats: each row's
    logsumexp, and the sum of its output times that gradient.

    Results are the gradients of the queries, keys and values, each for every head of the queries.
    """

    buffer_count = 12

    @property
    def name(self) -> str:
        return f"attention_backward_{self.variant}_v{self.vectors}"

    def _key_row(self, head: Head, result: Pointer, position: Int) -> Pointer:
        index = (head.batch * head.sizes.key_extent + position) * head.sizes.heads + head.first
        return result.to(f32) + index * self.width

    def _add_to_keys(
        self, block: Block, result: Pointer, span: tuple[Int, Int], weights: Pointer, rows: Pointer
    ) -> None:
        """Adds `weights`, [keys, rows], times `rows`, [rows, width]."""
        code, lanes, (start, count) = block.code, block.lanes, span
        most = max(n for n in range(1, _MOST_VECTORS + 1) if self.width // lanes % n == 0)
        tile = tile_of(self.tile, most)
        with code.loop(0, self.width, most * lanes) as d, code.loop(0, count, tile[0]) as k:
            totals = vectors.outer_products(
                code,
                (0, block.count),
                tile,
                lambda i, r: (weights + k * self.rows + r + i * self.rows).load(),
                lambda r: (
                    (rows + d + r * self.width + j * lanes).load(lanes) for j in range(most)
                ),
            )
            for i, own in enumerate(totals):
                with code.if_then(k + i < count):
                    (self._key_row(block.head, result, start + k + i) + d).add_all(own)

    def _statistics(self, block: Block, statistics: Pointer) -> Pointer:
        across = block.matrix(2)
        with block.code.loop(0, self.rows) as lane:
            at = statistics.to(f32) + block.head.result_index(block.row(lane)) * 2
            for i in range(2):
                (across + lane + i * self.rows).store((at + i).load())
        return across

    def write_task(self, code: Code, task: Int, sizes: Sizes, *buffers: Pointer) -> None:
        *operands, grad, statistics, grad_query, grad_key, grad_value = buffers
        head = Head(self, sizes, task, Operands(*operands))
        head.clear_padding(0, head.row_extent, (grad_query, self.width))
        with code.loop(0, sizes.key_extent) as position:
            for result in (grad_key, grad_value):
                self._key_row(head, result, position).clear(self.width * 4)

        with code.loop(0, head.rows, self.rows) as first:
            block = Block(self, head, first)
            queries, queries_across = block.load(head.query, sizes.query)
            grads, grads_across = block.load(grad, sizes.grad)
            pairs = self._statistics(block, statistics)
            logsumexps, expected = (list(block.read(pairs, i)) for i in range(2))
            totals = block.matrix(self.width)
            totals.clear((self.width + SPARE) * self.rows * 4)
            factors = (queries_across, self.width), (grads_across, self.width), (pairs, 2)
            with block.each_keys(*factors) as (start, count):
                keys = block.stage(head.keys, start, count)
                weights = block.products(keys, count, queries_across)
                values = block.stage(head.values, start, count)
                slopes = block.products(values, count, grads_across)
                # In place: from products to weights, and from their gradients to the products'.
                with code.loop(0, count) as k:
                    scores = zip(block.scores(weights, k), logsumexps, strict=True)
                    own = [heads.weight(code, *pair) for pair in scores]
                    own = block.where_seen(start + k, own, 0.0)
                    (weights + k * self.rows).store_all(own)
                    terms = zip(own, block.read(slopes, k), expected, strict=True)
                    own = [code.fmul(w, code.fsub(slope, mean)) for w, slope, mean in terms]
                    (slopes + k * self.rows).store_all([code.fmul(x, head.scale) for x in own])
                ones = [zeros(f32, block.lanes).type(1.0)] * self.vectors
                block.accumulate(totals, ones, keys, slopes, count)
                self._add_to_keys(block, grad_key, (start, count), slopes, queries)
                self._add_to_keys(block, grad_value, (start, count), weights, grads)
            block.store(totals, grad_query, queries)
