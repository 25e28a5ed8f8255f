import json

from hypothesis import given
from hypothesis import strategies as st

from fp8convert.storage.index import index_size, render_index


@given(st.dictionaries(st.text(), st.sampled_from(["a.safetensors", 'é"']), min_size=1))
def test_an_index_is_what_json_writes_and_has_the_size_that_was_planned(weight_map):
    shards = {
        shard: [name for name in weight_map if weight_map[name] == shard]
        for shard in weight_map.values()
    }
    index = {"metadata": {"total_size": 12}, "weight_map": weight_map}
    text = json.dumps(index, indent=2, sort_keys=True) + "\n"
    assert render_index(shards, 12) == text.encode()
    assert index_size(shards, 12) == len(text)
