"""Each encoder is compared with its model's library."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import otdist
from benchmarks.problems import random_text_model
from tests.assertions import assert_close, assert_near

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("default::UserWarning")

TEXTS = ["A sturdy kettle.", "", "It broke, twice! " * 300, "Très bon café", "A sturdy kettle."]


def test_default_text_encoder_matches_sentence_transformers(hub, device):
    library = pytest.importorskip("sentence_transformers")
    directory = hub("sentence-transformers/all-MiniLM-L6-v2")
    expected = library.SentenceTransformer(str(directory), device="cpu").encode(TEXTS)
    actual = otdist.embed(TEXTS, device=device)
    assert_near(actual.features, expected, 1e-5)
    assert actual.notes == {"truncated": 1, "empty": 1}
    local = otdist.embed(TEXTS, f"hf:{directory}", batch_size=1, device=device)
    assert_near(local.features, expected, 1e-5)
    assert otdist.frechet_distance(actual, local) < 1e-8


def test_bert_uses_mean_pooling(hub):
    directory = hub("google-bert/bert-base-uncased")
    model, tokenizer = (
        auto_class.from_pretrained(directory)
        for auto_class in (transformers.AutoModel, transformers.AutoTokenizer)
    )
    with torch.no_grad():
        states = [model(**tokenizer(t, truncation=True, return_tensors="pt"))[0] for t in TEXTS]
    actual = otdist.embed(TEXTS, "hf:google-bert/bert-base-uncased")
    assert_near(actual.features, torch.cat([state.mean(1) for state in states]), 1e-5)


def test_dinov2_matches_transformers(hub, photos, device):
    directory = hub("facebook/dinov2-small")
    images = [Image.fromarray(photos[0]).resize((300, 200)), Image.fromarray(photos[1, :, :, 0])]
    inputs = transformers.AutoImageProcessor.from_pretrained(directory)(images, return_tensors="pt")
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(directory)(**inputs).pooler_output
    actual = otdist.embed(images, "hf:facebook/dinov2-small", device=device)
    assert_near(actual.features, expected, 1e-4 if device == "cpu" else 2e-2)


def test_timm_encoder_matches_timm(hub, photos, device):
    timm = pytest.importorskip("timm")
    hub("timm/resnet18.a1_in1k")
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        expected = model(torch.stack([transform(Image.fromarray(x)) for x in photos[:3]]))
    for images in (photos[:3], photos[:3] / 255):
        assert_near(otdist.embed(images, "timm:resnet18", device=device).features, expected, 1e-5)


def synthesize_speech(rate, seconds):
    t = np.arange(int(rate * seconds)) / rate
    return (
        np.sin(np.pi * t / seconds) ** 2
        * sum(np.sin(k * 800 * t * (1 + t)) / k for k in (1, 2, 3))
        / 3
    ).astype("f4")


@pytest.mark.parametrize("name", ["facebook/wav2vec2-base-960h", "openai/whisper-tiny"])
def test_audio_encoder_matches_transformers(hub, name, tmp_path, device):
    soundfile, directory = pytest.importorskip("soundfile"), hub(name)
    clips = [synthesize_speech(16_000, 0.6), synthesize_speech(16_000, 1.0)]
    model = transformers.AutoModel.from_pretrained(directory)
    model = model.encoder if "whisper" in name else model
    extractor = transformers.AutoFeatureExtractor.from_pretrained(directory)
    with torch.no_grad():
        states = [
            model(**extractor(c, sampling_rate=16_000, return_tensors="pt"))[0][0] for c in clips
        ]
    expected = torch.stack([s[: len(c) // 320].mean(0) for s, c in zip(states, clips, strict=True)])
    for i, clip in enumerate(clips):
        soundfile.write(tmp_path / f"{i}.wav", clip, 16_000, "FLOAT")
    stereo = synthesize_speech(44_100, 1.0)[:, None] * [0.5, 1.5]
    soundfile.write(tmp_path / "2.WAV", stereo, 44_100, "FLOAT", format="WAV")
    soundfile.write(tmp_path / "3.wav", np.zeros(0), 8000)
    actual = otdist.embed(tmp_path, f"hf:{name}", device=device)
    assert_near(actual.features[:2], expected, 1e-4)
    assert_near(actual.features[2], expected[1], 1e-2)
    assert actual.notes == {"empty": 1, "resampled": 2, "averaged to one channel": 1}
    assert_near(otdist.embed(clips, f"hf:{name}", sample_rate=16_000).features, expected, 1e-4)


def test_speaker_model_returns_x_vector_and_counts_truncation(tmp_path):
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
    }
    config = transformers.Wav2Vec2Config(
        conv_dim=[8] * 7, tdnn_dim=[8] * 5, xvector_output_dim=6, **sizes
    )
    model, extractor = (
        transformers.Wav2Vec2ForXVector(config).eval(),
        transformers.Wav2Vec2FeatureExtractor(),
    )
    model.save_pretrained(tmp_path)
    extractor.save_pretrained(tmp_path)
    clip = synthesize_speech(16_000, 33)
    with torch.no_grad():
        expected = model(**extractor(clip[:480_000], sampling_rate=16_000, return_tensors="pt"))
    actual = otdist.embed([clip, clip[:50]], f"hf:{tmp_path}", sample_rate=16_000)
    assert_near(actual.features[:1], expected.embeddings, 1e-4)
    assert actual.notes == {"truncated": 1, "padded with silence": 1}


def test_untrained_pooler_is_not_used(tmp_path, photos):
    config = transformers.ViTConfig(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    model, processor = (
        transformers.ViTForImageClassification(config).eval(),
        transformers.ViTImageProcessor(),
    )
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    with torch.no_grad():
        expected = model.vit(**processor(list(photos[:2]), return_tensors="pt"))[0][:, 0]
    assert_near(otdist.embed(photos[:2], f"hf:{tmp_path}", device="cpu").features, expected, 1e-5)


def test_custom_code_and_pickles_never_run(tmp_path):
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "pytorch_model.bin").write_bytes(b"")
    with pytest.raises(ValueError, match="pickled ones are never loaded"):
        otdist.embed(["text"], f"hf:{tmp_path}")
    (tmp_path / "model.safetensors").write_bytes(b"")
    with pytest.raises(ValueError, match="its own code"):
        otdist.embed(["text"], f"hf:{tmp_path}")
    assert not (tmp_path / "ran").exists()


def delete_weights(directory):
    state = load_file(directory / "model.safetensors")
    save_file({k: v for k, v in state.items() if "intermediate" not in k}, directory / "new")
    (directory / "new").replace(directory / "model.safetensors")


def delete_vocabulary(directory):
    (directory / "tokenizer.json").unlink()


def add_pickled_module(directory):
    (directory / "modules.json").write_text(json.dumps([{"path": ""}, {"path": "2_Dense"}]))
    (directory / "2_Dense").mkdir()
    (directory / "2_Dense" / "pytorch_model.bin").write_bytes(b"")


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (delete_weights, r"no weights for .*intermediate"),
        (delete_vocabulary, "no vocabulary"),
        (add_pickled_module, r"2_Dense .* pickled ones are never loaded"),
    ],
)
def test_incomplete_text_model_is_rejected(tmp_path, corrupt, message):
    pytest.importorskip("sentence_transformers")
    random_text_model(tmp_path, 1)
    corrupt(tmp_path)
    with pytest.raises(ValueError, match=message):
        otdist.embed(["w1 w2"], f"hf:{tmp_path}")


@pytest.mark.parametrize("header", ["", "4 2\n"])
def test_glove_averages_known_tokens(tmp_path, header, device):
    (tmp_path / "v.txt").write_text(header + "good 1 0\nUS 0 4\n! 2 2\n. . . 9 9\n")
    actual = otdist.embed(["Good, US!", "unknown", ""], f"glove:{tmp_path}/v.txt", device=device)
    assert_close(actual.features, [[1, 2], [0, 0], [0, 0]], 1e-6)
    assert actual.notes == {"empty": 2}
