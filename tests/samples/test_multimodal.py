import pytest
from PIL import Image

from tests.samples import examples
from tests.samples.examples import (
    FAMILIES,
    SMOLVLM,
    compute_checksum,
    make_audio_url,
    make_conversation,
    make_image,
    make_part,
    to_data_url,
)
from tests.samples.workers import REFERENCE, convert_to_sample, decode_ids, get_record_error, get_worker

SMALL = to_data_url(make_image(60, 15))


def build_record(case):
    return {
        "messages": examples.build_case_messages(case),
        "images": [to_data_url(make_image(*size)) for size in case.get("images", [])],
        "videos": [[to_data_url(make_image(*size))] * frames for *size, frames in case.get("videos", [])],
        "audios": list(map(make_audio_url, case.get("audios", []))),
        "fps": case.get("fps"),
    }


def convert_with_smolvlm(record, **options):
    return convert_to_sample("multimodal", record, model=SMOLVLM, **options)


def find_masked_indices(actual, kind):
    return [index for index, bit in enumerate(actual[f"{kind}_mask"]) if bit]


def find_token_indices(actual, id):
    return [index for index, found in enumerate(actual["input_ids"]) if found == id]


def test_smolvlm_has_transformers_placeholders():
    for case, expected in zip(examples.list_cases("smolvlm"), REFERENCE["smolvlm"], strict=True):
        actual = convert_with_smolvlm(build_record(case), max_seq_len=4096)
        assert compute_checksum(actual["input_ids"]) == expected["input_ids"]
        assert find_masked_indices(actual, "image") == find_token_indices(
            actual, get_worker(SMOLVLM).tokenizer.added_tokens["<image>"]
        )
        assert decode_ids(actual["labels"], SMOLVLM) == "".join(
            f" {turn[0]}<end_of_utterance>" for turn in case["turns"][1::2]
        )
        assert actual["position_ids"] == list(range(len(actual["input_ids"])))
    assert actual["image_grids"] == [[1, 4, 1], [1, 4, 4], [1, 2, 4]]


@pytest.mark.parametrize("family", FAMILIES)
def test_qwen_has_transformers_placeholders_grids_and_positions(family, tmp_path):
    directory = examples.write_qwen(tmp_path, family)
    for case, expected in zip(examples.list_cases(family), REFERENCE[family], strict=True):
        actual = convert_to_sample("multimodal", build_record(case), model=directory, max_seq_len=9999)
        found = actual | {
            "input_ids": compute_checksum(actual["input_ids"]),
            "position_ids": compute_checksum(
                [[round(float(value), 2) for value in row] for row in actual["position_ids"]]
            ),
        }
        assert {key: found[key] for key in expected} == expected, case
        for kind in ("image", "video", "audio"):
            assert find_masked_indices(actual, kind) == find_token_indices(
                actual, get_worker(directory).tokenizer.added_tokens[f"<|{kind}_pad|>"]
            )
        assert sum(label >= 0 for label in actual["labels"]) == sum(len(turn[0]) + 1 for turn in case["turns"][1::2])


@pytest.mark.parametrize(
    "record",
    [
        {"messages": make_conversation("<image>Q", "A"), "images": [SMALL]},
        {
            "messages": make_conversation("Q", "A"),
            "images": [{"bytes": SMALL.partition(",")[2], "path": None}],
            "videos": None,
        },
        {"conversations": [{"from": "human", "value": "<image>Q"}, {"from": "gpt", "value": "A"}], "image": "a b.png"},
        {"messages": make_conversation([{"type": "image_url", "image_url": {"url": SMALL}}, make_part("Q")], "A")},
    ],
)
def test_all_image_source_formats_give_the_same_sample(record, tmp_path):
    make_image(60, 15).save(tmp_path / "a b.png")
    plain = {"messages": make_conversation([make_part("image"), make_part("Q")], "A"), "images": [SMALL]}
    assert convert_with_smolvlm(record, media_directory=str(tmp_path)) == convert_with_smolvlm(plain)


def test_image_size_follows_exif_orientation():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert convert_with_smolvlm(
        {"messages": make_conversation("Q", "A"), "image": to_data_url(make_image(60, 15), exif=exif)}
    )["image_grids"] == [[1, 4, 1]]


def test_zeroed_placeholders_keep_their_masks():
    record = {"messages": make_conversation("<video>Q<image>", "A"), "images": [SMALL], "videos": [[SMALL] * 3]}
    plain, zeroed = convert_with_smolvlm(record), convert_with_smolvlm(record, zero_placeholders=True)
    assert (
        len(find_masked_indices(plain, "video")),
        len(find_masked_indices(plain, "image")),
        plain["video_grids"],
    ) == (192, 320, [[3, 0, 0]])
    assert find_token_indices(zeroed, 0) == find_masked_indices(plain, "video") + find_masked_indices(plain, "image")
    assert zeroed | {"input_ids": None} == plain | {"input_ids": None}


def test_a_placeholder_in_a_text_part_is_text():
    actual = convert_with_smolvlm(
        {"messages": make_conversation([make_part("<image>"), make_part("image")], "A"), "images": [SMALL]}
    )
    assert len(find_token_indices(actual, get_worker(SMOLVLM).tokenizer.added_tokens["<image>"])) == 320


def test_truncation_never_splits_a_media_item():
    record = {"messages": make_conversation("<image>", "A", "<image>", "B"), "images": [SMALL] * 2}
    untruncated, truncated = convert_with_smolvlm(record), convert_with_smolvlm(record, max_seq_len=600)
    assert truncated["truncated"] and truncated["image_grids"] == [[1, 1, 4]] and sum(truncated["image_mask"]) == 320
    assert truncated["input_ids"] == untruncated["input_ids"][: len(truncated["image_mask"])]
    assert convert_with_smolvlm(record, max_seq_len=len(untruncated["labels"])) == untruncated
    assert convert_with_smolvlm(record, max_seq_len=len(untruncated["labels"]) - 1)["truncated"]
    assert "no response to label" in get_record_error("multimodal", record, model=SMOLVLM, max_seq_len=300)


@pytest.mark.parametrize(
    ("content", "media", "message"),
    [
        ("<image>", {}, "placeholders for 1 of `images`, but the record lists 0"),
        ("<image>", {"images": [SMALL] * 2}, "placeholders for 1 of `images`, but the record lists 2"),
        ("Q", {"images": [SMALL, "missing.png"]}, "image 2: There is no file"),
        ("Q", {"images": ["."]}, "image 1: There is no file"),
        ("Q", {"images": [SMALL[:-40]]}, "image 1: The image is corrupt"),
        ("Q", {"images": ["https://example.invalid/a.png"]}, "is not fetched"),
        ("Q", {"videos": ["clip.mp4"]}, "must be a list of frames"),
        ("Q", {"videos": [[SMALL]], "fps": 0}, "`fps` must be a number"),
        ("Q", {"audios": [make_audio_url(4000)]}, "does not support audio"),
    ],
)
def test_bad_media_gives_its_cause(content, media, message, tmp_path):
    record = {"messages": make_conversation(content, "A"), **media}
    assert message in get_record_error("multimodal", record, model=SMOLVLM, media_directory=str(tmp_path))


def test_audio_is_measured_at_the_models_sample_rate_and_limited_in_length(tmp_path):
    directory, messages = examples.write_qwen(tmp_path, "qwen2_5_omni"), make_conversation("Q", "A")
    actual = convert_to_sample(
        "multimodal", {"messages": messages, "audios": [make_audio_url(44_100, 44_100)]}, model=directory
    )
    assert (actual["audio_grids"], sum(actual["audio_mask"])) == ([[100]], 25)
    assert "the 5 seconds" in get_record_error(
        "multimodal", {"messages": messages, "audios": [make_audio_url(6000, 1000)]}, model=directory
    )
