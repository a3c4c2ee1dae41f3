"""Real models on the CPU: compiled, they must do what they do in eager."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import spotweld

STEPS = 16
PROMPTS = ("The quickest way to learn a language is", "Once upon a time, in a town by the sea,")
SENTENCES = (
    "A compiler.",
    "Rivers carry silt to the sea.",
    "She fixed the bicycle before breakfast, and rode it to work.",
    "Nobody expected the second act to be longer than the first, least of all the actors.",
    "Rain again.",
)


class CountingBackend:
    """spotweld, noting that graphs reach it and that they run."""

    def __init__(self):
        self.graphs = self.calls = 0

    def __call__(self, module, inputs):
        compiled = torch._dynamo.lookup_backend("spotweld")(module, inputs)
        self.graphs += 1  # only now: Dynamo may break off a compilation, and start it again

        def run(*args):
            self.calls += 1
            return compiled(*args)

        return run


def pretrained(kind, name, **config):
    try:
        tokenizer = hf.AutoTokenizer.from_pretrained(name)
        return kind.from_pretrained(name, dtype=torch.float32, **config).eval(), tokenizer
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")


def generator(name, cache, **config):
    model, tokenizer = pretrained(hf.AutoModelForCausalLM, name, **config)
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(list(PROMPTS), padding=True, padding_side="left", return_tensors="pt")

    def generate():
        lengths = {"min_new_tokens": STEPS, "max_new_tokens": STEPS}
        return model.generate(**inputs, **lengths, do_sample=False, cache_implementation=cache)

    return model, generate


def test_a_whole_language_model_generates_eagers_tokens():
    model, generate = generator("distilbert/distilgpt2", "dynamic", n_layer=2)
    expected, backend = generate(), CountingBackend()
    model.forward = torch.compile(model.forward, backend=backend, dynamic=True)
    assert generate().tolist() == expected.tolist()
    assert backend.calls >= STEPS


def test_a_deep_one_does_so_by_blocks():
    model, generate = generator("HuggingFaceTB/SmolLM2-135M-Instruct", "static")
    expected, graphs = generate(), torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    spotweld.compile(model, region="blocks", dynamic=False, fullgraph=True)
    assert generate().tolist() == expected.tolist()
    assert (
        2 <= graphs["unique_graphs"] - before <= 4
    )  # for the prompt and for a token, not by layer


def test_embedding_model_takes_batches_of_varying_length():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = pretrained(hf.AutoModel, name, num_hidden_layers=2)

    def embed(input_ids, attention_mask):
        tokens = model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        weights = attention_mask.unsqueeze(-1).float()
        return F.normalize((tokens * weights).sum(1) / weights.sum(1), dim=-1)

    backend = CountingBackend()
    compiled = torch.compile(embed, backend=backend, dynamic=True, fullgraph=True)
    batches = [SENTENCES[:2], SENTENCES[:3], SENTENCES, SENTENCES[2:], SENTENCES[::4] * 4]
    for sentences in batches:
        batch = tokenizer(list(sentences), padding=True, return_tensors="pt")
        args = batch["input_ids"], batch["attention_mask"]
        with torch.no_grad():
            torch.testing.assert_close(compiled(*args), embed(*args), rtol=1e-4, atol=1e-5)
    assert (backend.graphs, backend.calls) == (1, len(batches))


class SmallTransformer(nn.Module):
    def __init__(self, vocabulary, length, width=64):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, 4, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(2)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

    def forward(self, ids):
        inputs, length = ids[:, :-1], ids.shape[1] - 1
        x = self.tokens(inputs) + self.places(torch.arange(length))
        causal = torch.full((length, length), float("-inf")).triu(1)
        for block in self.blocks:
            x = block(x, causal, is_causal=True)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), ids[:, 1:].flatten())


def test_training_follows_eagers_loss_curve():
    vocabulary, length = 50, 24
    # Each sequence counts upward in steps of its own, which the model can learn.
    starts, strides = torch.randint(vocabulary, (50, 16, 1)), torch.randint(1, 4, (50, 16, 1))
    batches = (starts + strides * torch.arange(length + 1)) % vocabulary
    initial = SmallTransformer(vocabulary, length)

    def losses(wrap):
        model = copy.deepcopy(initial)
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        forward, update, curve = wrap(model), wrap(optimizer.step), []
        for batch in batches:
            loss = forward(batch)
            loss.backward()
            update()
            optimizer.zero_grad()
            curve.append(loss.detach())
        return torch.stack(curve)

    backend = CountingBackend()
    expected, curve = losses(lambda f: f), losses(lambda f: torch.compile(f, backend=backend))
    assert expected[-1] < expected[0] / 2
    torch.testing.assert_close(curve, expected, rtol=2e-3, atol=0)
    assert backend.calls >= 2 * len(batches)
