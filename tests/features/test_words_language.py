import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import calcarine as cal
from encoding.features.language.network import LanguageNetwork

TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "!", *"abcde", *(f"##{c}" for c in "abcde")]
RANDOM = np.random.default_rng(0)
TEXT = ["".join(RANDOM.choice(list("abcde"), RANDOM.integers(1, 3))) for _ in range(30)]
SIZES = {"vocab_size": len(TOKENS), "num_hidden_layers": 3, "num_attention_heads": 2}


def save(folder, kind, seed=0):
    pieces = Tokenizer(models.WordPiece({t: i for i, t in enumerate(TOKENS)}, unk_token="[UNK]"))
    pieces.pre_tokenizer = pre_tokenizers.Whitespace()
    common = {**SIZES, "hidden_size": 8, "max_position_embeddings": 40, "initializer_range": 0.5}
    if kind == "gpt2":
        config = transformers.GPT2Config(**common, bos_token_id=2, eos_token_id=2)
    else:
        special = [("[CLS]", 2), ("[SEP]", 3)]
        pieces.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", None, special)
        config = transformers.AutoConfig.for_model(
            kind, **common, intermediate_size=16, embedding_size=8
        )
    torch.manual_seed(seed)
    model = transformers.AutoModel.from_config(config).eval()
    model.save_pretrained(folder)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=pieces, bos_token="[CLS]")
    tokenizer.save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def networks(tmp_path_factory):
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in ("gpt2", "bert", "albert")}
    return {kind: (folder, save(folder, kind)) for kind, folder in folders.items()}


def reference(model, words, layer):
    """The state at the last token, from a plain pass over these words alone."""
    ids = [TOKENS.index("##" * (at > 0) + c) for word in words for at, c in enumerate(word)]
    ending = [] if model.config.model_type == "gpt2" else [3]
    with torch.no_grad():
        states = model(torch.tensor([[2, *ids, *ending]]), output_hidden_states=True).hidden_states
    return states[layer][0, len(ids)].numpy()


@pytest.mark.parametrize("kind", ["gpt2", "bert", "albert"])
@pytest.mark.parametrize("layer", [0, 2, -1])
def test_each_word_sees_exactly_its_past(networks, kind, layer):
    folder, model = networks[kind]
    space = cal.LanguageModel(folder, layer, 3, stride=1)
    expected = [reference(model, TEXT[max(0, at - 3) : at + 1], layer) for at in range(10)]
    np.testing.assert_allclose(space.in_context(TEXT[:10]), expected, atol=1e-4)
    alone = [reference(model, [word], layer) for word in ("ab", "c", "ab")]
    np.testing.assert_allclose(space.embed(["ab", "c!", "ab"]), alone, atol=1e-4)


def test_no_word_depends_on_its_batch(tmp_path):
    model = save(tmp_path, "convbert")
    expected = [reference(model, TEXT[: at + 1], 2) for at in range(6)]
    np.testing.assert_allclose(
        cal.LanguageModel(tmp_path, 2).in_context(TEXT[:6]), expected, atol=1e-4
    )


def test_a_later_word_in_lower_case_leaves_capitals_lowered(networks):
    space, words = cal.LanguageModel(networks["gpt2"][0]), ["ab", "c", "de", "ea"]
    found = np.asarray(space.in_context([*map(str.upper, words), "bb"]))
    np.testing.assert_allclose(found[:4], space.in_context(words), atol=1e-4)


def test_a_fit_bounds_the_width_unless_all_units_are_asked_for(networks, monkeypatch):
    folder, stories = networks["gpt2"][0], [cal.EventTable(range(30), 1, TEXT)]
    assert len(cal.LanguageModel(folder).learn(stories).columns()) == 8
    monkeypatch.setattr("encoding.features.language.space._USUAL_COMPONENTS", 3)
    usual, three = (cal.LanguageModel(folder, components=k).learn(stories) for k in (None, 3))
    np.testing.assert_array_equal(usual.embed(TEXT), three.embed(TEXT))
    assert len(cal.LanguageModel(folder, components="all").learn(stories).columns()) == 8
    assert len(cal.LanguageModel(folder).learn([cal.EventTable([0, 1], 1, "a")]).columns()) == 8


def test_strides_share_a_pass(networks):
    folder, model = networks["gpt2"]
    begins = [0] * 6 + [4] * 4 + [8] * 4
    expected = [reference(model, TEXT[begin : at + 1], 2) for at, begin in enumerate(begins)]
    found = cal.LanguageModel(folder, 2, 5, stride=4).in_context([w.upper() for w in TEXT[:14]])
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(("kind", "context"), [("gpt2", None), ("gpt2", 35), ("bert", 30)])
def test_later_words_change_nothing_even_where_the_tokens_overflow(networks, kind, context):
    space = cal.LanguageModel(networks[kind][0], context=context)
    whole = np.asarray(space.in_context(TEXT * 2))
    for cut in (7, 29, 45):
        other = np.asarray(space.in_context([*(TEXT * 2)[:cut], "e" * 60, "a"]))
        np.testing.assert_allclose(other[:cut], whole[:cut], atol=1e-4)


def test_layers_share_a_pass_that_stops_early_and_is_cached(networks, monkeypatch):
    space, calls = cal.LanguageModel(networks["gpt2"][0], [2, 1]), []
    blocks = space._network().blocks
    hooks = [blocks[k].register_forward_hook(lambda *_, k=k: calls.append(k)) for k in (1, 2)]
    with hooks[0], hooks[1]:
        both = np.asarray(space.in_context(TEXT[:12]))
    assert calls == [1]
    monkeypatch.delattr(LanguageNetwork, "states")
    one = cal.LanguageModel(space.name, 1).in_context(TEXT[:12])
    np.testing.assert_array_equal(one, both[:, 8:])


def test_it_works_without_room_in_the_cache(networks, cache, monkeypatch, other_device):
    monkeypatch.setenv("CALCARINE_CACHE_LIMIT", "0.1kB")
    space, words = cal.LanguageModel(networks["gpt2"][0]), cal.EventTable(range(30), 1, TEXT)
    found = space(words, device=other_device).rechunk(4)
    np.testing.assert_allclose(found, space.in_context(TEXT), atol=1e-4)
    assert not list(cache.rglob("*.npy"))


def test_a_card_that_torch_lacks_is_refused(networks):
    space = cal.LanguageModel(networks["gpt2"][0])
    with pytest.raises(cal.InputError, match="a network runs on torch"):
        np.asarray(space.in_context(TEXT, device="cuda:99"))


def test_components_are_those_of_the_training_words(networks):
    whole = cal.LanguageModel(networks["gpt2"][0])
    stories = [cal.EventTable(range(15), 1, words) for words in (TEXT[:15], TEXT[15:])]
    reduced = cal.LanguageModel(whole.name, components=3).learn(stories)
    states = np.concatenate([whole.in_context(words) for words in stories])
    peer = make_pipeline(StandardScaler(), PCA(3)).fit(states)
    expected = peer.transform(whole.embed(TEXT))
    np.testing.assert_allclose(np.abs(reduced.embed(TEXT)), np.abs(expected), atol=1e-3)


@pytest.mark.parametrize("components", [None, 4])
def test_a_saved_model_notices_other_weights(networks, tmp_path, components):
    folder = shutil.copytree(networks["gpt2"][0], tmp_path / "network")
    picks = np.random.default_rng(1).choice(TEXT, (3, 90))
    stories = [cal.EventTable(range(90), 1, words) for words in picks]
    space = cal.LanguageModel(folder, components=components).learn(stories[:2])
    runs = [cal.Run(words, cal.Stream.from_array(np.asarray(space(words)), 1)) for words in stories]
    cal.Encoder(space, cal.Lags(0, 0)).fit(runs[:2]).save(tmp_path / "model")
    assert cal.load(tmp_path / "model").score(runs[2]).r.min() > 0.99
    save(folder, "gpt2", seed=1)
    with pytest.raises(cal.InputError, match="not the language model that was fitted with"):
        cal.load(tmp_path / "model").score(runs[2])


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("gpt2", {"layer": 4}, "layers 0 to 3"),
        ("gpt2", {"layer": "last"}, "whole numbers"),
        ("gpt2", {"context": 500}, "cannot fit"),
        ("gpt2", {"context": 2, "stride": 9}, "3 at most"),
        ("bert", {"stride": 2}, "bidirectional"),
    ],
)
def test_settings_that_cannot_work(networks, kind, settings, message):
    with pytest.raises(cal.InputError, match=message):
        cal.LanguageModel(networks[kind][0], **settings).in_context(TEXT)


def test_weights_under_other_names_are_in_the_hash(tmp_path):
    found = []
    for seed in range(2):
        keys = save(tmp_path, "gpt2", seed).state_dict()
        (tmp_path / "model.safetensors").replace(tmp_path / "part.safetensors")
        index = {"metadata": {}, "weight_map": dict.fromkeys(keys, "part.safetensors")}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
        found.append(cal.LanguageModel(tmp_path).embed("ab"))
    assert not np.allclose(*found)


def test_a_configuration_cannot_call_for_kernels_or_other_weights(networks, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    folder = shutil.copytree(networks["gpt2"][0], tmp_path / "network")
    config, expected = (
        json.loads((folder / "config.json").read_text()),
        cal.LanguageModel(folder).embed("a"),
    )
    for key in ("attn_implementation", "_attn_implementation"):
        (folder / "config.json").write_text(json.dumps({**config, key: "no such kernel"}))
        np.testing.assert_array_equal(cal.LanguageModel(folder).embed("a"), expected)
    (folder / "config.json").write_text(
        json.dumps({**config, "transformers_weights": "adapter_model.bin"})
    )
    with pytest.raises(cal.InputError, match="sets transformers_weights"):
        cal.LanguageModel(folder).embed("a")


def test_neither_pickles_nor_a_folder_s_code_are_run(networks, tmp_path):
    folder = shutil.copytree(networks["gpt2"][0], tmp_path / "network")
    (folder / "model.safetensors").unlink()
    torch.save(networks["gpt2"][1].state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(cal.InputError, match="safetensors"):
        cal.LanguageModel(folder).embed("a")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    own = '{"model_type": "own", "auto_map": {"AutoConfig": "own.C", "AutoModel": "own.M"}}'
    (folder / "config.json").write_text(own)
    with pytest.raises(cal.InputError, match="never run"):
        cal.LanguageModel(folder).embed("a")
    assert not (tmp_path / "ran").exists()
