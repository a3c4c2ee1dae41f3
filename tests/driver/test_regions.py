"""`spotweld.compile`."""

import copy
import inspect
import pickle
import warnings

import pytest
import torch
from stacked import Block, Model, is_symbolic
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import spotweld
from spotweld.driver import regions
from spotweld.driver.blocks import find_blocks


def test_blocks_compile_once_for_all_layers_and_train(graphs):
    model, x = Model(24), torch.randn(4, 8)
    eager, keys = copy.deepcopy(model), list(model.state_dict())
    assert spotweld.compile(model, region="blocks") is model and list(model.state_dict()) == keys
    for each in (model, eager):
        each(x.requires_grad_()).sum().backward()
    assert len(graphs) == 2  # forward and backward
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, eager)))


@torch.no_grad()
@pytest.mark.parametrize(
    ("settings", "symbolic"),
    [
        ({}, [False]),
        ({"dynamic": True}, [True]),
        ({"enabled": False}, []),
        ({"region": "blocks", "methods": ["encode", "head"]}, [False, False, False]),
        ({"region": "blocks", "methods": "head", "dynamic_methods": True}, [False, True]),
        ({"options": {"compile.region": "blocks", "compile.blocks": ["Linear"]}}, [False, False]),
    ],
    ids=str,
)
@pytest.mark.option(
    "compile.enabled",
    "compile.region",
    "compile.blocks",
    "compile.methods",
    "compile.dynamic_methods",
    "compile.dynamic",
)
def test_regions(graphs, settings, symbolic):
    model, x = Model(), torch.randn(4, 8)
    expected = model(x)
    torch.testing.assert_close(spotweld.compile(model, **settings)(x), expected)
    assert list(map(is_symbolic, graphs)) == symbolic


@torch.no_grad()
def test_a_compiled_model_is_still_an_ordinary_module(graphs):
    model, x, seen = Model(), torch.randn(4, 8), []
    spotweld.compile(model, region="blocks", methods=["encode"], fullgraph=True)
    assert list(inspect.signature(model.layers[0].forward).parameters) == ["x"]
    before = model(x)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.layers[1].linear.bias += 1
        assert regions.is_compiled(twin) and not torch.equal(twin(x), before)
    model.layers[2].register_forward_hook(lambda *_: seen.append(1))
    assert torch.equal(model(x), before) and seen and len(graphs) == 2
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), before)
    spotweld.compile(model, enabled=False)
    assert not regions.is_compiled(model) and "forward" not in vars(model.layers[0])


@torch.no_grad()
def test_layers_with_a_key_value_cache_share_their_code(monkeypatch):
    import transformers

    def counting(module, _, **__):
        traced.append(module)
        return module.forward

    def logits():
        return model.generate(
            torch.tensor([[3, 4, 5]]), min_new_tokens=4, max_new_tokens=4, do_sample=False,
            output_logits=True, return_dict_in_generate=True,
        ).logits  # fmt: skip

    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=5,
        num_attention_heads=2,
    )
    model, traced = transformers.LlamaForCausalLM(config).eval(), []
    expected = logits()
    monkeypatch.setattr(regions, "backend", counting)
    spotweld.compile(model, region="blocks", fullgraph=True)
    torch.testing.assert_close(logits(), expected)
    indices = [layer.self_attn.layer_idx for layer in model.model.layers]
    assert len(traced) == 3  # the prompt, one token, and a cache of any length
    assert repr(indices) == "[0, 1, 2, 3, 4]"


@torch.no_grad()
def test_a_layers_index_is_a_number_to_whoever_else_reads_it(monkeypatch):
    import transformers

    class Attention(nn.Module):
        def __init__(self, index):
            super().__init__()
            self.layer_idx, self.linear = index, nn.Linear(8, 8)

        def forward(self, x, cache):
            return scaled(self, cache.update(x, x, self.layer_idx)[0])

    def scaled(module, x):
        i = module.layer_idx
        numbers = i % 2 + 2**i - (3 - i) // 2 + (i > 0) + (i != 1) + [5, 7][i] + float(i) + -i
        return x * i + numbers + i * x, f"{i} {i:02}"

    def outcome():
        cache, x = transformers.DynamicCache(), torch.ones(1, 1, 1, 8)
        for index in range(2):
            cache.update(x, x, index)
        return [(y.tolist(), name) for y, name in (layer(x, cache) for layer in layers)]

    layers = nn.ModuleList(map(Attention, range(2)))
    expected = outcome()
    monkeypatch.setattr(regions, "backend", lambda module, _, **__: module.forward)
    spotweld.compile(layers, region="blocks")
    assert outcome() == expected


def test_checkpointed_blocks_that_set_attributes_are_compiled(graphs):
    class Noting(Block):
        def forward(self, x):
            self.has_run = True
            return super().forward(x)

    model, x = nn.Sequential(*(checkpoint_wrapper(Noting()) for _ in range(2))), torch.randn(4, 8)
    eager = copy.deepcopy(model)
    for each in (spotweld.compile(model, region="blocks"), eager):
        each(x.requires_grad_()).sum().backward()
    assert len(graphs) == 2 and all(block.has_run for block in model)
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, eager)))


def test_which_blocks_are_found():
    class Stage(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.blocks = nn.Sequential(Block(width), Block(width))

        def forward(self, x):
            return self.blocks(x)

    def kinds(model):
        return [type(block).__name__ for block in find_blocks(model)]

    attributes = nn.Module()
    attributes.first, attributes.second = Block(), Block()
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2)
    assert kinds(nn.Sequential(Stage(4), nn.ReLU(), Stage(8))) == ["Block"] * 4
    assert kinds(nn.Sequential(Stage(4), Stage(4), Stage(8))) == ["Stage"] * 3
    assert kinds(nn.Sequential(*[Block()] * 3)) == ["Block"]
    assert kinds(attributes) == ["Block"] * 2
    assert kinds(encoder) == ["TransformerEncoderLayer"] * 2


@torch.no_grad()
def test_blocks_of_torchs_own_classes(graphs):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.ReLU()) for _ in range(12)))
    x = torch.randn(4, 8)
    expected = model(x)
    torch.testing.assert_close(spotweld.compile(model, region="blocks")(x), expected)
    assert len(graphs) == 1


@pytest.mark.parametrize(("limit", "count"), [(2, 2), (10, 10)])
@pytest.mark.option("compile.recompile_limit")
def test_the_recompile_limit(graphs, limit, count):
    before = torch._dynamo.config.recompile_limit

    @spotweld.compile(recompile_limit=limit)
    def fn(x, name):
        return x + 1 if name else x

    for n in range(10):
        assert fn(torch.zeros(8), str(n)).sum() == 8
    assert len(graphs) == count and torch._dynamo.config.recompile_limit == before


@pytest.mark.option("compile.data_dependent", "compile.fullgraph")
def test_data_dependent_capture_and_fullgraph(graphs):
    def fn(x):
        return (x + 1).nonzero() + 1

    x = torch.tensor([0, -1, 2])
    assert torch.equal(spotweld.compile(fn, data_dependent=True)(x), fn(x)) and len(graphs) == 1
    torch.compiler.reset()
    assert torch.equal(spotweld.compile(fn)(x), fn(x)) and len(graphs) == 3
    with pytest.raises(torch._dynamo.exc.Unsupported):
        spotweld.compile(lambda x: print(x + 1), fullgraph=True)(x)


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (Model(), {"regoin": "blocks"}, "did you mean 'region'"),
        (Model(), {"methods": ["encod"]}, "Model has no 'encod'; did you mean 'encode'"),
        (Model(), {"methods": ["training"]}, "no method"),
        (Model(), {"region": "blocks", "blocks": ["Blok"]}, "did you mean 'Block'"),
        (Model(), {"dynamic": True, "options": {"compile.dynamic": False}}, "contradicts"),
        (Block(), {"region": "blocks"}, "nothing repeats in this Block"),
        (torch.sin, {"region": "blocks"}, "needs a module"),
    ],
)
def test_mistakes_are_named_and_change_nothing(model, settings, message):
    with pytest.raises(spotweld.OptionError, match=message):
        spotweld.compile(model, **settings)
    assert not regions.is_compiled(model)


def test_torch_compile_says_what_reaches_it_too_late(cpu, monkeypatch):
    with pytest.warns(UserWarning, match=r"compile\.dynamic = True .*call\): use spotweld\.comp"):
        cpu.compile(lambda x: x + 1, options={"compile.dynamic": True})(cpu.randn(8))
    monkeypatch.setenv("SPOTWELD_COMPILE_FULLGRAPH", "1")
    with pytest.warns(UserWarning, match="set in SPOTWELD_COMPILE_FULLGRAPH"):
        cpu.compile(lambda x: x + 1)(cpu.randn(8))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "torch.compile has already traced")
        spotweld.compile(lambda x: x + 1)(cpu.randn(8))
