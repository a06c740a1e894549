"""What is shown of a URL."""

import pytest

from infer.jobs.formats import urls
from infer.jobs.formats.locations import has_secret, shown_name

HIDDEN = {
    "http://TOKEN@host/in.jsonl": "http://host/in.jsonl",
    "HTTPS://me:PASS@host:8443/in.jsonl": "HTTPS://host:8443/in.jsonl",
    "https://me@mail.org:PA@SS@host/in.jsonl": "https://host/in.jsonl",
    "https://me:PA/SS@host/in.jsonl?to=a@b": "https://host/in.jsonl",
    "https://me:PA?SS@host/in.jsonl": "https://host/in.jsonl",
    "https://me:PA?S=S@host/in.jsonl": "https://host/in.jsonl",
    "https://me:P@A#SS@host/in.jsonl": "https://host/in.jsonl",
    "https://me:PA::SS@[::1]:80/in.jsonl": "https://[::1]:80/in.jsonl",
    "https://TO/KEN@host/in.jsonl": "https://host/in.jsonl",
    "https://T/OKEN/@host.org/in.jsonl?KEY": "https://host.org/in.jsonl",
    "https://me:12/SS@host:8443/in.jsonl": "https://host:8443/in.jsonl",
    "https://host/in.jsonl?key=KEY": "https://host/in.jsonl",
    "https://host/in.jsonl#KEY": "https://host/in.jsonl",
    "https://host?user=me@mail.org&key=KEY": "https://host",
    "https://host?user=me@KEY": "https://host",
    "https://host/in.jsonl?next=a::https://KEY": "https://host/in.jsonl",
    "s3://KEY:SE/CR+ET@bucket/a#1.jsonl": "s3://bucket/a#1.jsonl",
    "sftp://me:PASS@host/d/in.jsonl": "sftp://host/d/in.jsonl",
    "abfs://rows@account.dfs.core.windows.net/a.csv?sig=KEY": "abfs://rows@account.dfs.core.windows.net/a.csv",
    "simplecache::https://TOKEN@host/in.jsonl": "simplecache::https://host/in.jsonl",
    "zip://a?.csv::https://TOKEN@host/all.zip?KEY": "zip://a?.csv::https://host/all.zip",
    "zip://a.csv::filecache::ftp://me:PASS@host/all.zip": "zip://a.csv::filecache::ftp://host/all.zip",
}
PLAIN = [
    "me@home?.jsonl",
    "https://host/@me/a@2.jsonl",
    "https://host.org/rows@1.2/a.jsonl",
    "http://localhost:80/me@mail.org/a.jsonl",
    "s3://bucket/me@mail.org/a.jsonl",
    "hf://datasets/org/rows@v2/a.parquet",
    "zip://me@home.csv::/data/all.zip",
]


@pytest.mark.parametrize("typed", HIDDEN)
def test_credentials_are_left_out(typed):
    assert (shown_name(typed), has_secret(typed)) == (HIDDEN[typed], True)
    assert urls.redacted_in(f"at --input-file={typed} now") == f"at --input-file={HIDDEN[typed]} now"


@pytest.mark.parametrize("typed", [*PLAIN, *dict.fromkeys(HIDDEN.values())])
def test_a_name_without_any_is_shown_whole(typed):
    assert (shown_name(typed), has_secret(typed)) == (typed, False)
