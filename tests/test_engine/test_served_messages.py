"""A served model's messages become token ids, and come back the same."""

from array import array

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from engine.clients.messages import MessageTokenizer
from engine.model.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def lossy(tmp_path_factory):
    """A tokenizer that normalises, folds case and lacks most characters."""
    vocabulary = {token: id for id, token in enumerate(["<unk>", "▁", *"abcé"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    tokenizer.normalizer = tokenizers.normalizers.Sequence(
        [tokenizers.normalizers.NFKC(), tokenizers.normalizers.Lowercase()]
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    folder = tmp_path_factory.mktemp("lossy")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return MessageTokenizer(folder, "lossy")


TEXTS = st.lists(st.sampled_from([*"abcAé ▁\n\0中😀", "e\u0301", "<unk>", "<|end|>"]), max_size=30).map(
    "".join
)
TURNS = st.fixed_dictionaries({"role": st.sampled_from(["system", "user", "assistant"]), "content": TEXTS})


@given(st.lists(TURNS, min_size=1, max_size=3))
def test_messages_survive_any_tokenizer(lossy, turns):
    assert lossy.messages(array("i", lossy.encode_turns(turns))) == turns


def test_a_prompt_is_as_long_as_under_the_tokenizers_own_template(checkpoint):
    turns = [{"role": role, "content": "Some words."} for role in ("system", "user", "assistant", "user")]
    local, served = Tokenizer(checkpoint(), "tiny"), MessageTokenizer(checkpoint(), "tiny")
    assert len(served.encode_turns(turns)) == len(local.encode_turns(turns))
