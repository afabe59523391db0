from transformers import CLIPTokenizer

from ait_diffusion.compile.checkpoint.tokenizer import byte_tokenizer


def test_words_are_single_tokens_and_any_other_text_survives_saving(tmp_path):
    words = ["on", "orange", "range", "green", "red", "a"]
    byte_tokenizer(words).save_pretrained(tmp_path)
    tokenizer = CLIPTokenizer.from_pretrained(tmp_path)
    assert tokenizer.tokenize(" ".join(words).upper()) == [f"{word}</w>" for word in words]

    ids = tokenizer("phare à 灯台 🙂", padding="max_length").input_ids
    assert len(ids) == 77 and ids[-1] == len(tokenizer) - 1
    assert tokenizer.decode(ids, skip_special_tokens=True) == "phare à 灯台 🙂"
