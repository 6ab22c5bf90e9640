"""Each family's token IDs and pixels against transformers' processor, under its real template."""

import json
import random
import sys
from functools import partial
from importlib import import_module
from typing import NamedTuple

import numpy as np
import pytest
from transformers import AutoTokenizer, ProcessorMixin

from pelton_common.errors import CheckpointError, RequestError
from pelton_tokenizer.chat.template import text_part
from pelton_tokenizer.media.processor import Detail
from pelton_tokenizer.text.prompts import PromptBuilder
from tests.chat.templates import CONTROL, SOURCES, needs_trl
from tests.media.pictures import (
    GEMMA3_TOKENS,
    GEMMA4_TOKENS,
    HALVES,
    QWEN,
    QWEN_TOKENS,
    Family,
    build_prompt,
    noise,
    save_family,
    saved,
    tiles_of,
)

pytestmark = needs_trl


def qwen_patches(tile, patch):
    height, width, _ = tile.shape
    blocks = tile.reshape(height // patch // 2, 2, patch, width // patch // 2, 2, patch, 3)
    rows = blocks.transpose(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, 1, patch**2)
    return rows.repeat(2, 2).reshape(len(rows), -1)


def same_as_qwen(tiles, given, patch):
    grids = [[1, tile.shape[0] // patch, tile.shape[1] // patch] for tile in tiles]
    assert np.asarray(given["image_grid_thw"]).tolist() == grids
    assert_close(
        np.concatenate([qwen_patches(tile, patch) for tile in tiles]), given["pixel_values"]
    )


def same_as_gemma4(tiles, given):
    for tile, theirs, places in zip(
        tiles, given["pixel_values"], given["image_position_ids"], strict=True
    ):
        rows, columns = tile.shape[0] // 16, tile.shape[1] // 16
        assert np.asarray(places).max(0).tolist() == [columns - 1, rows - 1]
        patches = tile.reshape(rows, 16, columns, 16, 3).swapaxes(1, 2).reshape(rows * columns, -1)
        assert_close(patches, theirs[: len(patches)])


def same_as_planes(tiles, given):
    """Mistral's are padded to the largest."""
    planes = np.asarray(given["pixel_values"])
    planes = planes.reshape(-1, *planes.shape[-3:])
    sizes = np.asarray(given.get("image_sizes", [planes.shape[2:]] * len(planes)))
    for tile, theirs, (height, width) in zip(tiles, planes, sizes, strict=True):
        assert_close(tile.transpose(2, 0, 1), theirs[:, :height, :width])


def assert_close(ours, theirs):
    """One step of a byte is at least 4e-3."""
    assert ours.shape == tuple(theirs.shape) and np.abs(ours - np.asarray(theirs)).max() < 1e-5


class Row(NamedTuple):
    family: Family
    template: str  # in trl
    processor: str  # its module's and its class's names in transformers
    image_processor: str
    compare: object = same_as_planes
    nested: bool = False
    options: dict = {}  # noqa: RUF012 (of the reference's call)


GEMMA3 = Family(
    "gemma3",
    [*GEMMA3_TOKENS.values()],
    {"size": {"height": 112, "width": 112}, "resample": 2, "do_pan_and_scan": None} | HALVES,
    {"image_seq_length": 16},
    GEMMA3_TOKENS,
)
CROPS = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 40}
CROPS |= {"pan_and_scan_max_num_crops": 4, "pan_and_scan_min_ratio_to_activate": 1.2}
SMOLVLM = Family(
    "idefics3",
    ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", "<row_1_col_1>"],
    {"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 64}, "resample": 1} | HALVES,
    {"image_seq_len": 4},
)
_QWEN3 = ("qwen3_vl.Qwen3VL", "qwen2_vl.Qwen2VL", partial(same_as_qwen, patch=16))
_IDEFICS = ("idefics3.Idefics3",) * 2
ROWS = {
    "qwen3.5": Row(QWEN, "qwen3_5_think", *_QWEN3),
    "qwen3-vl": Row(QWEN._replace(model_type="qwen3_vl_moe"), "qwen3_vl", *_QWEN3, nested=True),
    "qwen2.5-vl": Row(
        Family("qwen2_5_vl", QWEN_TOKENS, {"min_pixels": 3136, "max_pixels": 150_000}),
        "qwen2_5_vl",
        "qwen2_5_vl.Qwen2_5_VL",
        "qwen2_vl.Qwen2VL",
        partial(same_as_qwen, patch=14),
    ),
    "gemma3": Row(GEMMA3, "gemma3", "gemma3.Gemma3", "gemma3.Gemma3"),
    "gemma3-crops": Row(
        GEMMA3._replace(image=GEMMA3.image | CROPS), "gemma3", *["gemma3.Gemma3"] * 2, options=CROPS
    ),
    "gemma4": Row(
        Family("gemma4", [*GEMMA4_TOKENS.values()], {"max_soft_tokens": 70}, {}, GEMMA4_TOKENS),
        "gemma4_v10",
        *["gemma4.Gemma4"] * 2,
        same_as_gemma4,
        nested=True,
    ),
    "mistral3": Row(
        Family(
            "mistral3",
            ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
            {"patch_size": {"height": 14, "width": 14}, "size": {"longest_edge": 308}},
            {"patch_size": 14, "spatial_merge_size": 2},
        ),
        "mistral_medium_3_5",
        *["pixtral.Pixtral"] * 2,
    ),
    "smolvlm-parts-only": Row(SMOLVLM, "smolvlm", *_IDEFICS),
    "smolvlm-whole": Row(
        SMOLVLM._replace(image=SMOLVLM.image | {"do_image_splitting": False}),
        "smolvlm_v2",
        *_IDEFICS,
    ),
    "smolvlm-uneven": Row(
        SMOLVLM._replace(image=SMOLVLM.image | {"size": {"longest_edge": 151}}),
        "smolvlm",
        *_IDEFICS,
    ),
}


def reference_class(name, module_prefix, class_suffix):
    package, stem = name.split(".")
    module = import_module(f"transformers.models.{package}.{module_prefix}_{package}")
    return getattr(module, stem + class_suffix)


def reference_processor(row, folder, patch):
    """On Pillow. It gets no part for sound or video, since those need torchvision."""
    images = reference_class(row.image_processor, "image_processing_pil", "ImageProcessorPil")
    patch.setattr(ProcessorMixin, "check_argument_for_proper_class", lambda *_: None)
    patch.setitem(
        sys.modules, images.__module__.replace("_pil_", "_"), sys.modules[images.__module__]
    )
    kind = reference_class(row.processor, "processing", "Processor")
    parts = dict.fromkeys(kind.get_attributes()) | {
        "image_processor": images(**json.loads(json.dumps(row.family.image))),
        "tokenizer": AutoTokenizer.from_pretrained(folder),
    }
    return kind(**parts, **row.family.processor)


@pytest.fixture(scope="module", params=ROWS)
def case(request, tmp_path_factory):
    row = ROWS[request.param]
    source = SOURCES[row.template]
    folder = tmp_path_factory.mktemp("family")
    save_family(folder, row.family, source, sorted(set(CONTROL.findall(source))), row.nested)
    with pytest.MonkeyPatch.context() as patch:
        yield row, PromptBuilder(folder), reference_processor(row, folder, patch)


def chat_about(first, second):
    return [
        {"role": "user", "content": [first, text_part("one two"), second, text_part("tea")]},
        {"role": "assistant", "content": [text_part("milk")]},
        {"role": "user", "content": [text_part("go")]},
    ]


def test_ids_and_pixels_equal_transformers_at_odd_sizes(case):
    row, builder, reference = case
    draw = random.Random(0)
    sizes = [(1, 1), (3, 301), (700, 9), (64, 64), (48, 80), (601, 457)]
    sizes += [(draw.randrange(5, 420), draw.randrange(5, 420)) for _ in range(6)]
    for pair in zip(sizes[::2], sizes[1::2], strict=True):
        images = [noise(*size, seed) for seed, size in enumerate(pair)]
        prompt = build_prompt(builder, chat_about(*map(saved, images)))
        parts = chat_about({"type": "image"}, {"type": "image"})
        text = reference.tokenizer.apply_chat_template(
            parts, tokenize=False, add_generation_prompt=True
        )
        given = reference(
            text=text, images=images, add_special_tokens=False, padding=False, **row.options
        )
        assert prompt.ids == np.asarray(given["input_ids"])[0].tolist(), pair
        messages = [image.message for image in prompt.images]
        row.compare(
            [
                (t - np.array(m.mean)) / np.array(m.std)
                for t, m in zip(tiles_of(prompt), messages, strict=True)
            ],
            given,
        )
        image_id = builder.vocabulary.token_id(row.family.tokens[0])
        spans = [prompt.ids[m.start : m.start + m.length] for m in messages]
        assert all(span[0] == span[-1] == image_id for span in spans)
        assert sum(span.count(image_id) for span in spans) == prompt.ids.count(image_id)


def test_typed_placeholders_stay_text(case):
    row, builder, _ = case
    typed = " ".join(row.family.tokens)
    with_typed, without = (
        build_prompt(builder, [{"role": "user", "content": [text, saved(noise(50, 50)), text]}]).ids
        for text in (typed, "tea")
    )
    for id in map(builder.vocabulary.token_id, row.family.tokens):
        assert with_typed.count(id) == without.count(id)
    assert builder.vocabulary.decode(with_typed, keep_special=False).count(typed) == 2


def test_images_keep_their_places_when_a_history_is_mended(case):
    """The results come in the wrong order, and not every template has a place for them."""
    _, builder, _ = case
    files = [saved(noise(60, 60, seed)) for seed in range(4)]
    calls = [{"id": id, "name": "look", "arguments": "{}"} for id in "ab"]
    history = [
        {"role": "system", "content": ["Zero", files[0]]},
        {"role": "user", "content": ["One", files[1], "go"]},
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "b", "content": ["Three", files[3]]},
        {"role": "tool", "tool_call_id": "a", "content": ["Two", files[2]]},
    ]
    prompt = build_prompt(builder, history)
    starts = {image.picture.file: image.message.start for image in reversed(prompt.images)}
    words = ["Zero", "One", "Two", "Three"]
    for count, file in enumerate(files, 1):
        before = builder.vocabulary.decode(prompt.ids[: starts[file]], keep_special=False)
        assert [word for word in words if word in before] == words[:count]


def test_low_detail_and_the_engines_limit_shrink_a_picture(case):
    _, builder, _ = case
    layout = partial(builder.placer.processor.layout, 4000, 3000)
    full, low, limited = (
        [tile.runs * tile.tokens for tile in layout(detail).tiles]
        for detail in (Detail(), Detail(low=True), Detail(most_tokens=20))
    )
    assert len(low) == 1 and low[0] <= full[0] and 0 < max(limited) <= 20


def test_a_template_that_lies_only_in_chat_template_json_is_found(tmp_path):
    save_family(tmp_path, SMOLVLM, template=None)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": SOURCES["smolvlm"]}))
    builder = PromptBuilder(tmp_path)
    assert "User: tea" in builder.vocabulary.decode(
        build_prompt(builder, "tea").ids, keep_special=False
    )


def test_a_template_that_drops_an_image_is_an_error(tmp_path):
    builder = PromptBuilder(save_family(tmp_path, template="{{ messages[-1].content }}"))
    history = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
    history[0]["images"] = [saved(noise(9, 9))]
    with pytest.raises(RequestError, match="0 image placeholders where 1 belong"):
        build_prompt(builder, history)


def test_the_operators_settings_win_and_bad_ones_are_named(tmp_path, caplog):
    save_family(tmp_path)
    builder = PromptBuilder(tmp_path, image_settings={"max_pixels": 64 * 64})
    [image] = build_prompt(builder, "hi", images=[saved(noise(300, 300))]).images
    assert (image.message.height, image.message.length) == (64, 4)
    for settings in ({"max_pixel": 5}, {"max_pixels": "many"}):
        with pytest.raises(CheckpointError, match=r"--mm-processor-kwargs.*max_pixel"):
            PromptBuilder(tmp_path, image_settings=settings)
    (tmp_path / "preprocessor_config.json").unlink()
    assert PromptBuilder(tmp_path).placer is None
    assert "preprocessor_config.json is missing" in caplog.text
