import json
import sys
import textwrap
from pathlib import Path

import onnx
import onnx_ir as ir
import pytest
from onnx_ir.passes.common import RemoveUnusedNodesPass

from surgery import Pass, PassManager, SurgeryError
from tests.models import conv_bn_relu, noise, ops, parse, transform

ON_IR = """
    import onnx_ir as ir
    def swap(model, op):
        model.graph[-1].op_type = op
"""
ON_GRAPHSURGEON = """
    import onnx_graphsurgeon as gs
    def swap(graph, op):
        graph.nodes[-1].op = op
"""
KINDS = {
    "subclass": ON_IR
    + """
    from surgery import Pass
    class Swap(Pass):
        op: str
        def run(self, model, context):
            swap(model, self.op)
    """,
    "function": ON_IR + "    def Swap(model, op='Abs'): swap(model, op)",
    "function of an ir.Graph": ON_IR + "    def Swap(graph: ir.Graph, op): graph[-1].op_type = op",
    "onnx-ir pass": ON_IR
    + """
    class Swap(ir.passes.InPlacePass):
        def __init__(self, op): self.op = op
        def call(self, model):
            swap(model, self.op)
            return ir.passes.PassResult(model, True)
    """,
    "function that returns a copy": ON_IR
    + """
    def Swap(model, op):
        copy = model.clone()
        swap(copy, op)
        return copy
    """,
    "graphsurgeon subclass": ON_GRAPHSURGEON
    + """
    from surgery import GraphSurgeonPass
    class Swap(GraphSurgeonPass):
        op: str
        def edit(self, graph, context):
            swap(graph, self.op)
    """,
    "graphsurgeon function": ON_GRAPHSURGEON + "    def Swap(g: gs.Graph, op): swap(g, op); return g.cleanup()",
    "graphsurgeon class": ON_GRAPHSURGEON
    + """
    from dataclasses import dataclass
    @dataclass
    class Swap:
        op: str
        def run(self, graph): swap(graph, self.op)
    """,
}


@pytest.fixture
def run(surgery):
    def call(code, *entries, file="mine.py"):
        Path("project").mkdir(exist_ok=True)
        Path("project", file).write_text(textwrap.dedent(code))
        listed = "".join(f"\n  - {entry}" for entry in entries)
        Path("project/p.yaml").write_text(f"input: ../net.onnx\noutput: ../out.onnx\npasses:{listed}\n")
        return surgery("run", "project/p.yaml")

    return call


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_pass_runs_and_is_verified(run, kind):
    model = conv_bn_relu()
    onnx.helper.set_model_props(model, {"labels": "cat"})
    model.graph.node[0].metadata_props.add(key="scope", value="stem")
    onnx.save(model, "net.onnx")

    done = run(KINDS[kind], "mine.py:Swap: {op: Tanh}")
    assert (done.status, Path("out.onnx").exists()) == (1, False)
    assert "failed in pass 'Swap'" in done.err

    done = run(KINDS[kind], "mine.py:Swap: {op: Tanh, effect: changes}", "fold-batchnorm")
    assert "Swap changes the function on purpose" in done.out
    result = onnx.load("out.onnx")
    assert ops(result) == ["Conv", "Tanh"]
    assert (result.metadata_props, result.ir_version) == (model.metadata_props, model.ir_version)
    assert result.graph.node[0].metadata_props == model.graph.node[0].metadata_props
    manifest = json.loads(Path("out.manifest.json").read_text())
    assert manifest["pipeline"]["passes"][0] == {"mine.py:Swap": {"op": "Tanh", "effect": "changes"}}
    assert manifest["verification"]["checks"][0]["passes"] == ["fold-batchnorm"]


def test_a_module_is_found_beside_the_pipeline_or_installed(run):
    entries = "my_module:Swap: {op: Relu}", "onnx_ir.passes.common:RemoveUnusedNodesPass"
    done = run(KINDS["function"], *entries, file="my_module.py")
    del sys.modules["my_module"]
    assert done.status == 0
    assert "after RemoveUnusedNodesPass" in done.out


def test_a_pass_may_import_its_neighbour_when_it_runs(run):
    Path("project").mkdir()
    Path("project/my_neighbour.py").write_text("WORD = 'hello'")
    done = run(
        "def greet(model, context):\n import my_neighbour\n context.report.note(my_neighbour.WORD)", "mine.py:greet"
    )
    sys.modules.pop("my_neighbour", None)
    assert "hello" in done.out


@pytest.mark.parametrize("file", ["passes.py", "onnx.py"])
def test_a_files_name_shadows_nothing(run, file):
    assert run(KINDS["function"], f"{file}:Swap: {{op: Relu}}", "simplify", file=file).status == 0


@pytest.mark.parametrize(
    ("code", "entry", "status", "words"),
    [
        ("def Swap(model): pass", "mine.py:Swop", 2, "line 4: mine.py has no 'Swop'. Did you mean 'Swap'?"),
        ("", "mien.py:Swap", 2, "does not exist. Did you mean 'mine.py'?"),
        ("", "no_such_module:Swap", 2, "Install what is missing"),
        ("def Swap(:", "mine.py:Swap", 2, "SyntaxError"),
        ("Swap = 3", "mine.py:Swap", 2, "'Swap' is not a pass"),
        ("def Swap(model, rate=1): pass", "mine.py:Swap: {rat: 2}", 2, "Did you mean 'rate'?"),
        ("def Swap(model, rate): pass", "mine.py:Swap", 2, "'rate' in Swap is missing"),
        ("def Swap(model): pass", "mine.py:Swap: {effect: change}", 2, "Did you mean 'changes'?"),
        ("def Swap(model):\n  {}['head']", "mine.py:Swap", 2, "mine.py, line 2"),
        ("def Swap(model): raise SystemExit(0)", "mine.py:Swap", 2, "Pass 'Swap' failed"),
        ("def Swap(model): model.graph.remove(model.graph[0])", "mine.py:Swap", 2, "left a broken graph"),
        ("def Swap(model): model.graph.outputs[0].name = 'z'", "mine.py:Swap", 1, "changed the interface"),
    ],
)
def test_mistakes_are_named_and_write_nothing(run, code, entry, status, words):
    done = run(code, entry)
    assert (done.status, Path("out.onnx").exists()) == (status, False)
    assert words in done.err


def test_a_pass_that_changes_the_function_may_change_the_interface(run):
    code = """
        import numpy as np, onnx_graphsurgeon as gs
        def behead(graph):
            graph.outputs = [graph.nodes[1].outputs[0]]
            graph.inputs[0].name = "image"
            graph.cleanup()
    """
    assert run(code, "simplify", "mine.py:behead: {effect: changes}", "fold-batchnorm", "convert-dtype").status == 0
    result = onnx.load("out.onnx")
    onnx.checker.check_model(result, full_check=True)
    assert (result.graph.input[0].name, result.graph.output[0].name) == ("image", "n")


@pytest.mark.parametrize("size", [16, 4096])
def test_editing_a_weight_in_place_cannot_change_the_reference(size):
    def double(model):
        model.graph.initializers["w"].const_value.numpy()[:] *= 2

    def double_in_graphsurgeon(graph):
        graph.tensors()["w"].values[:] *= 2

    for step in (double, double_in_graphsurgeon):
        model = ir.from_proto(parse(f"(float[{size}] x) => (float[{size}] y) {{ y = Mul(x, w) }}", w=noise(size)))
        model.graph.initializers["w"].const_value = ir.tensor(noise(size))
        with pytest.raises(SurgeryError, match="double"):
            PassManager([step]).run(model)
        assert (model.graph.initializers["w"].const_value.numpy() == noise(size)).all()


def test_objects_serve_as_passes_in_python():
    class Count(Pass):
        def run(self, model, context):
            context.report.changed("saw a node", len(model.graph))

    _, report = transform(conv_bn_relu(), RemoveUnusedNodesPass(), lambda model: None, Count(), verify=True)
    assert (report.name, report.changes) == ("Count", {"saw a node": 3})


def test_a_pass_states_its_order_and_preconditions():
    class Picky(Pass):
        def order_error(self, earlier, target):
            return None if earlier else "Put simplify first."

        def unmet_precondition(self, model, context):
            return "there is no Gemm"

    with pytest.raises(SurgeryError, match=r"Picky cannot run here. Put simplify first"):
        PassManager([Picky()])
    assert transform(conv_bn_relu(), "simplify", Picky())[1].notes == ["Skipped: there is no Gemm."]


def test_the_passes_command_describes_a_pass_of_the_users(surgery):
    Path("mine.py").write_text("def swap(model, rate=0.5):\n  '''Swaps the head.'''")
    out = surgery("passes", "mine.py:swap").out
    assert "Swaps the head." in out
    assert "rate (default: 0.5)" in out


def test_the_docstring_of_a_users_option_is_its_help(surgery):
    text = 'from surgery import Pass\nclass Mine(Pass):\n    "Does it."\n    gain: float = 2\n    """How much."""\n'
    Path("mine.py").write_text(text)
    assert "gain (default: 2)\n      How much." in surgery("passes", "mine.py:Mine").out
