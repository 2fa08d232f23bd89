"""A double of a board's trtexec, with faults that each test invents. It is no evidence about hardware.

It logs in the words of TensorRT 10.3 or 8.5, reads packed inputs, and writes its outputs with six digits. A shell
script hands each call to a thread of the test, which spares it the start of Python.
"""

import json
import os
import threading
import traceback
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.inference.formats import layout
from tests.models import session

SCRIPT = """#!/bin/sh
call={home}/call.$$
{{ pwd; printf '%s\\n' "$@"; }} >"$call"
mkfifo "$call.reply"
echo "$call" >{home}/calls
eval "$(cat "$call.reply")"
"""
ON_THE_DLA = (
    "Conv", "ConvTranspose", "MaxPool", "AveragePool", "Relu", "LeakyRelu", "PRelu", "Sigmoid", "Tanh", "Abs", "Clip",
    "BatchNormalization", "Add", "Sub", "Mul", "Max", "Min", "Concat", "Split", "Slice", "Reshape", "Transpose",
    "Resize", "Softmax", "ReduceMax", "GlobalMaxPool", "LRN",
)  # fmt: skip
NO_LAYER = ("Cast", "QuantizeLinear", "DequantizeLinear", "Constant")


@dataclass
class Layer:
    node: onnx.NodeProto
    shapes: list  # of its inputs
    constants: list  # the names of those that are weights
    feeders: list  # the layers that compute the others
    in_int8: bool

    @property
    def op(self):
        return self.node.op_type

    def __getitem__(self, name):
        """The largest value of an attribute, or 0."""
        return next((np.max(helper.get_attribute_value(a)) for a in self.node.attribute if a.name == name), 0)

    def __hash__(self):
        return id(self)

    def __eq__(self, other):
        return self is other


def never(_):
    return False


class Board:
    def __init__(self, home):
        self.home, self.builds, self.problems = home, [], []
        self.behave()
        home.mkdir(exist_ok=True)
        os.mkfifo(home / "calls")
        self._calls = os.fdopen(os.open(home / "calls", os.O_RDWR), "r")
        (home / "trtexec").write_text(SCRIPT.format(home=home))
        (home / "trtexec").chmod(0o755)
        threading.Thread(target=self._serve, daemon=True).start()

    def behave(
        self, *, refuses=never, poisons=never, miscomputes=never, also_runs=never, needs_fallback=never,
        is_too_large=never, mishap=lambda number: None, code=100300, cap=16, joins=False, fatal=False, slower=1,
    ):  # fmt: skip
        """`joins`: unconnected layers share a subgraph. `fatal`: a subgraph that fails ends the build.

        `mishap` gives, for a build's number, shell commands to run in its place.
        """
        vars(self).update({key: value for key, value in locals().items() if key != "self"})

    def close(self):
        (self.home / "calls").write_text("\n")

    def _serve(self):
        with self._calls:
            while call := self._calls.readline().strip():
                folder, *words = Path(call).read_text().splitlines()
                try:
                    reply = self._trtexec(Path(folder), words, Path(f"{call}.out"))
                except Exception:
                    self.problems.append(traceback.format_exc())
                    reply = "exit 99"
                Path(f"{call}.reply").write_text(reply)

    def _trtexec(self, folder, words, out):
        flags, banner = dict(word.partition("=")[::2] for word in words), f"TensorRT.trtexec [TensorRT v{self.code}] #"
        assert len(flags) == len(words), "trtexec refuses a flag that is given twice"
        self._lines, mishap = [f"&&&& RUNNING {banner} trtexec {' '.join(words)}", "[I] Selected Device: Orin"], None
        if "--saveEngine" in flags:
            self.builds.append(flags)
            mishap = self.mishap(len(self.builds))
        passed = True
        if "--loadEngine" in flags:
            self._run(folder, flags)
        elif "--onnx" in flags and mishap is None:
            passed = self._build(folder, flags)
        ending = [f"&&&& {'PASSED' if passed else 'FAILED'} {banner} trtexec"] * (mishap is None)
        out.write_text("".join(f"{line}\n" for line in (*self._lines, *ending)))
        return f"cat {out}; {mishap or f'exit {int(not passed)}'}"

    def _say(self, level, text):
        self._lines.append(f"[01/02/2026-03:04:05] [{level}] [TRT] {text}")

    def _layers(self, model, flags, folder):
        graph = onnx.shape_inference.infer_shapes(model).graph
        values = (*graph.input, *graph.value_info, *graph.output)
        shapes = {v.name: [d.dim_value for d in v.type.tensor_type.shape.dim] for v in values}
        weights = {each.name: list(each.dims) for each in graph.initializer}
        halves, layers, made, rounded = _pinned(flags, "--layerPrecisions", "fp16"), [], {}, set()
        if "--calib" in flags:
            rounded = {line.rpartition(": ")[0] for line in (folder / flags["--calib"]).read_text().splitlines()[1:]}
        for node in model.graph.node:
            names = [name for name in node.input if name]
            if node.op_type in NO_LAYER:
                made |= {node.output[0]: made[names[0]]} if names and names[0] in made else {}
                weights |= {node.output[0]: weights[names[0]]} if names and names[0] in weights else {}
                rounded |= {node.output[0]} if node.op_type == "DequantizeLinear" else set()
                continue
            in_int8 = names[0] in rounded and not halves(node.name)
            sizes, feeders = [(shapes | weights).get(name, []) for name in names], [made[n] for n in names if n in made]
            layers.append(Layer(node, sizes, [name for name in names if name in weights], feeders, in_int8))
            made |= dict.fromkeys(node.output, layers[-1])
        return layers

    def _build(self, folder, flags):
        model, strict = onnx.load(folder / flags["--onnx"]), "--allowGPUFallback" not in flags
        layers, on_dla = self._layers(model, flags, folder), []
        pins = _pinned(flags, "--layerDeviceTypes", "GPU"), _pinned(flags, "--layerPrecisions", "fp32")
        assert self.code >= 8600 or "--layerDeviceTypes" not in flags
        for layer in layers:
            self._say("V", f"Parsing node: {layer.node.name} [{layer.op}]")
        for layer in (each for each in layers if "--useDLACore" in flags and not any(p(each.node.name) for p in pins)):
            is_usual = layer.op in ON_THE_DLA and len(layer.shapes[0]) == 4
            is_usual &= layer.op != "Clip" or numpy_helper.to_array(_weight(model, layer.node.input[1])) == 0
            is_usual &= layer["dilations"] < 2 or "Pool" not in layer.op
            is_refused = not (is_usual or self.also_runs(layer)) or self.refuses(layer)
            if strict and (is_refused or self.needs_fallback(layer)):
                name = layer.node.name if is_refused else layer.constants[0]
                text = f"Layer '{name}' is not supported on DLA but GPU fallback is not enabled."
                self._say("E", f"Error[2]: Error Code 2: Internal Error (Assertion allowGPUFallback failed. {text})")
                return False
            if is_refused:
                verdict = "Unsupported on DLA. Switching this layer's device type to GPU."
                self._say("W", f"Layer '{layer.node.name}' ({layer.op.upper()}): {verdict}")
            else:
                on_dla.append(layer)
        candidates, loadables = self._subgraphs(layers, on_dla), []
        for group in candidates:
            if len(loadables) == self.cap:
                text = f"DLA supports only {self.cap} subgraphs per DLA core."
                self._say("W", f"{text} Switching to GPU for layer {group[0].node.name}")
            elif not (any(map(self.poisons, group)) or self.is_too_large(group)):
                loadables.append(group)
            elif strict or self.fatal:
                self._say("E", f"Error[10]: Could not find any implementation for node {_title(group)}.")
                return False
            else:
                self._say("W", f"{_title(group)} cannot be compiled by DLA, falling back to GPU.")
        self._report(layers, candidates, loadables)
        self.on_dla = [layer for group in loadables for layer in group]
        self.on_gpu, self.loadables = [layer for layer in layers if layer not in self.on_dla], len(loadables)
        self.wrong = [layer.node.output[0] for layer in self.on_dla if self.miscomputes(layer)]
        self.ms = self.slower * (0.2 * len(loadables) + sum(map(_ms, self.on_dla))) + sum(map(_ms, self.on_gpu)) / 30
        engine = {"model": model.SerializeToString().hex(), "wrong": self.wrong, "ms": self.ms, "flags": flags}
        (folder / flags["--saveEngine"]).write_text(json.dumps(engine))
        return True

    def _subgraphs(self, layers, on_dla):
        stages, groups = {}, []
        for layer in layers:
            stages[layer] = max((stages[each] + (each not in on_dla) for each in layer.feeders), default=0)
            if layer in on_dla:
                alike = [group for group in groups if stages[group[0]] == stages[layer]]
                near = [group for group in alike if self.joins or set(group) & set(layer.feeders)]
                groups = [group for group in groups if group not in near] + [[*chain(*near), layer]]
        return [sorted(group, key=layers.index) for group in groups]

    def _report(self, layers, candidates, loadables):
        is_final, titles = self.code < 100000, [_title(group) for group in loadables]
        listed = [layer for group in (loadables if is_final else candidates) for layer in group]
        self._say("V", "---------- Layers Running on DLA ----------")
        for name in titles if is_final else (layer.node.name for layer in listed):
            self._say("V", f"[DlaLayer] {name}")
        self._say("V", "---------- Layers Running on GPU ----------")
        for layer in (each for each in layers if each not in listed):
            self._say("V", f"[GpuLayer] {layer.op.upper()}: {layer.node.name}")
        if is_final:
            return
        for group in loadables:
            self._say("V", f"{_title(group)} successfully offloaded to DLA.")
            self._say("V", f"{_title(group)}: DLA Network Layer Information:")
            self._lines += (f"Layer({each.op.upper()}): {each.node.name}, Precision: Half, x -> y" for each in group)
        self._say("V", "Engine Layer Information:")
        self._lines += (f"Layer(DLA): {title}, Tactic: 0x3, x -> y" for title in titles)
        kept = {layer for group in loadables for layer in group}
        self._lines += (
            f"Layer({each.op}): {each.node.name}, Tactic: 0x0, x -> y" for each in layers if each not in kept
        )

    def _run(self, folder, flags):
        engine = json.loads((folder / flags["--loadEngine"]).read_text())
        assert "--buildDLAStandalone" not in engine["flags"], "trtexec cannot run a loadable"
        ms, model = engine["ms"], onnx.load_from_string(bytes.fromhex(engine["model"]))
        self._lines.append(
            f"[I] GPU Compute Time: min = {ms:g} ms, max = {ms:g} ms, mean = {ms:g} ms, median = {ms:g} ms"
        )
        if "--exportOutput" not in flags:
            return
        files = dict(each.replace("'", "").rsplit(":", 1) for each in flags["--loadInputs"].split(","))
        formats, feeds = engine["flags"].get("--inputIOFormats", "").split(","), {}
        for index, value in enumerate(model.graph.input):
            kind, word = value.type.tensor_type, formats[index % len(formats)]
            dtype, shape = helper.tensor_dtype_to_np_dtype(kind.elem_type), [dim.dim_value for dim in kind.shape.dim]
            stored = np.fromfile(folder / files[value.name], np.float16 if word.startswith("fp16") else dtype)
            at, size, *_ = layout("chw16" if "chw16" in word else "linear", shape, stored.itemsize)
            assert stored.size == size
            feeds[value.name] = stored[at].astype(dtype)
        for index, node in reversed(list(enumerate(model.graph.node))):
            if (name := node.output[0]) in engine["wrong"]:
                node.output[0] = f"{name}.right"
                model.graph.node.insert(index + 1, helper.make_node("Add", [node.output[0]] * 2, [name]))
        rows = []
        for value, array in zip(model.graph.output, session(model).run(None, feeds), strict=True):
            numbers, sizes = ", ".join(f"{each:g}" for each in array.ravel().tolist()), "x".join(map(str, array.shape))
            rows.append(
                f'  {{ "name" : "{value.name}"\n  , "dimensions" : "{sizes}"\n  , "values" : [ {numbers} ]\n  }}'
            )
        (folder / flags["--exportOutput"]).write_text("[\n{}\n]\n".format(",\n".join(rows)))


def _weight(model, name):
    return next(each for each in model.graph.initializer if each.name == name)


def _pinned(flags, flag, word):
    pins = [each.rpartition(":") for each in flags.get(flag, "").split(",")]
    return lambda name: any(fnmatchcase(name, pattern) for pattern, _, to in pins if to == word)


def _title(group):
    return f"{{ForeignNode[{'...'.join(dict.fromkeys((group[0].node.name, group[-1].node.name)))}]}}"


def _ms(layer):
    size = np.prod(layer.shapes[0]) / 4e6
    macs = np.prod(layer.shapes[1]) * np.prod(layer.shapes[0][2:]) / 3e8 if layer.op == "Conv" else 0
    return float(0.005 + max(size, macs) / (20 if layer.in_int8 else 1))
