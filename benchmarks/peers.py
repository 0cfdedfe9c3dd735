"""ONNX Runtime and OpenVINO, in float32, on a model's export to ONNX."""

import tempfile
from pathlib import Path

import torch

NAMES = ("onnxruntime", "openvino")


class _Positional(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        named = dict(zip(self.names, inputs, strict=True))
        if "input_ids" in named:
            # Without a mask, a decoder looks for packed sequences by an op that is not exported.
            named.setdefault("attention_mask", torch.ones_like(named["input_ids"]))
        return self.model(**named)[0]


def export(model, inputs, path, **settings):
    names = list(inputs)
    wrapped, examples = _Positional(model, names).eval(), tuple(inputs.values())
    torch.onnx.export(wrapped, examples, str(path), input_names=names, dynamo=False, **settings)


def _peer(load):
    """`load` takes the path of an ONNX file, and gives a function of a dict of arrays."""

    def compile_(model):
        loaded = []

        def call(**inputs):
            if not loaded:
                # The peers of a row have one temporary folder, and the first exports for both.
                if not (path := Path(tempfile.gettempdir(), "model.onnx")).exists():
                    export(model, inputs, path)
                loaded.append(load(str(path)))
            return [torch.from_numpy(loaded[0]({name: x.numpy() for name, x in inputs.items()}))]

        return call

    return compile_


def load_onnxruntime(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads would go on spinning through the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda arrays: session.run(None, arrays)[0]


onnxruntime = _peer(load_onnxruntime)


@_peer
def openvino(path):
    import openvino

    # On a CPU with bfloat16 instructions it would use them unasked.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda arrays: request.infer(arrays)[0]
