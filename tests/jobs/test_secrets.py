from dsemiboost.jobs.secrets import mask_settings, mask_text

SECRET_KEY = "dummy-secret-value"


def test_credentials_are_masked_in_text_and_settings(monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "token-from-the-environment")
    url = "sftp://me:p@ss@127.0.0.1/a?.csv?sig=abc&se=1"
    settings = {
        "out": url,
        "storage_options": {"client": {"secret": SECRET_KEY}},
        "params": {"C": 1},
    }
    hidden = "sftp://***@127.0.0.1/a?.csv?***&***"
    assert (
        mask_text(f"{url} {SECRET_KEY} token-from-the-environment", settings) == f"{hidden} *** ***"
    )
    assert mask_settings(settings) == {
        "out": hidden,
        "storage_options": "***",
        "params": {"C": 1},
    }


def test_password_is_masked_in_url_fragments():
    settings = {"data": {"path": ["s3://ACCESSKEY:first/second@bucket/rows.csv"]}}
    text = "s3://ACCESSKEY:first/second@bucket; ACCESSKEY:first/second@bucket; ACCESSKEY:first"
    assert mask_text(text, settings) == "s3://***@bucket; ***@bucket; ***"
    assert mask_settings(settings) == {"data": {"path": ["s3://***@bucket/rows.csv"]}}
    assert mask_text(harmless := "http://127.0.0.1:80/rows@2.csv", {}) == harmless


def test_column_named_like_a_credential_is_not_masked():
    settings = {"model": {"column_types": {"keyword": "category"}}}
    assert mask_text("keyword: category", settings) == "keyword: category"
    assert mask_settings(settings) == settings
