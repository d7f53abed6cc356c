import json
import time

import pytest

from observer.credentials import MASK, masked, masked_text

SECRET = "PLANTED"
LONG = f"{SECRET}0a1b2c3d4e5f6g7h8i9j"

NAMES = """hf_token HF_TOKEN hfToken hftoken hub_token token use_auth_token push_to_hub_token acme_token api_key apiKey
    APIKEY api-key X-Api-Key openai.api_key WANDB_API_KEY wandb_key AWS_SECRET_ACCESS_KEY aws_access_key_id
    aws_session_token client_secret secret password PGPASSWORD db_passwd db_pass db_pwd passphrase private_key
    credentials Authorization auth cookie api_keys access_tokens hf_token_2 HF_TOKEN_WRITE slack_webhook_url
    connection_string github_pat"""
TEXTS = [
    f"hf_{LONG}",
    f"sk-{LONG}",
    f"sk-ant-api03-a_b-{LONG}",
    f"ghp_{LONG}",
    f"wandb_v1_{LONG}",
    f"xoxb-12-{LONG}",
    f"AKIA{SECRET}123456789",
    f"eyJhbGciOiJIUzI1.eyJzdWIiOiIx.{SECRET}",
    f"-----BEGIN RSA PRIVATE KEY-----\n{SECRET}\n-----END RSA PRIVATE KEY-----",
    f"postgresql://me:{SECRET}@db.example.org:5432/runs",
    f"redis://:{SECRET}@example.org",
    f"https://me@example.org:a@b/c#{SECRET}@example.org/data",
    f"https://{SECRET}@example.org/repository.git",
    f"me:{SECRET}@tcp(example.org)/runs",
    f"https://example.org/data.tar?X-Amz-Expires=60&X-Amz-Signature={SECRET}",
    f"https://example.org/data.tar?X-Amz-Credential={SECRET}%2Fs3&part=1",
    f"https://example.org/data.tar?sv=2022&sig={SECRET}%3D",
    f"https://example.org/data.tar?access_token={SECRET}",
    f"https://hooks.slack.com/services/T0/B0/{SECRET}",
    f"python train.py --lr 0.1 --token={SECRET} --seed 1",
    f"python train.py --hf-token {SECRET}",
    f"python train.py --password 'two {SECRET} words'",
    f"python train.py +logger.api_key={SECRET}",
    f"export HF_TOKEN={SECRET}; python train.py",
    f"wandb login --relogin {LONG}",
    f"curl -H 'Authorization: Basic {SECRET}' example.org",
    f"curl -H 'authorization: bearer {SECRET}' example.org",
    f"curl -u me:{SECRET} example.org",
    f"Server=example.org;Password={SECRET};Database=runs",
    f"Arguments(lr=0.1, hub_token='{SECRET}')",
    f"['train.py', '--token', '{SECRET}']",
    json.dumps({"logger": {"api_key": f'a"{SECRET}'}}),
    json.dumps(json.dumps({"api_key": SECRET})),
    f"logger:\n  password: {SECRET}\n",
]
NESTINGS = [
    {"a": [{"b": {"password": SECRET}}]},
    {"wandb": {"key": SECRET}},
    {"credentials": {"me": [SECRET]}},
    {"auth": ("me", SECRET)},
    {"hf_token": {"value": SECRET}},
    {"env": [{"name": "HF_TOKEN", "value": SECRET}]},
    {"headers": [["X-Api-Key", SECRET]]},
    {"argv": ["train.py", "--token", SECRET, "--lr", "0.1"]},
    {"argv": ["train.py", f"--token={SECRET}"]},
    {"acme_key": LONG},
    {"mixture": {f"https://me:{SECRET}@example.org/data": 0.5}},
]
VISIBLE = {
    "max_tokens": 512,
    "pad_token": "<pad>",
    "eos_token": "END",
    "odd_token": "<|odd|>",
    "eos_token_id": 2,
    "experts_per_token": 2,
    "additional_special_tokens": ["<a>", "b"],
    "tokenizer": "gpt2",
    "tokenizer_name": "sk-learn-baseline-model",
    "token_pooling": "mean",
    "levels": ["token", "sentence"],
    "step_key": "trainer/global_step",
    "text_key": "text",
    "key": "input_ids",
    "num_key_value_heads": 8,
    "forward_pass": "fused",
    "author": "me",
    "secret_length": 100,
    "use_auth_token": True,
    "hub_token": None,
    "api_key": "",
    "api_key_file": "keys/openai.txt",
    "loader": "hf_transformers",
    "commit": "65933ba0" * 5,
    "image": f"pytorch:2.6@sha256:{'65933ba0' * 8}",
    "data": ["https://example.org:8080/data@main?split=train", "ssh://git@example.org/a.git", "hf://datasets/a/b@v1"],
    "command": "train.py --max_tokens=512 --pad_token '<pad>' --use_auth_token --experts_per_token 2 --token=None",
    "argv": ["--use_auth_token", "--lr", "0.1", "--pad_token", "x", "--experts_per_token", "2"],
    "optimizer": {"lr": 1e-3, "betas": [0.9, 0.99]},
}


@pytest.mark.parametrize("name", NAMES.split())
def test_a_credential_is_known_by_its_name(name):
    assert masked({name: SECRET, "lr": 0.1}) == {name: MASK, "lr": 0.1}
    assert masked_text(f"train.py --{name}={SECRET} --lr=0.1") == f"train.py --{name}={MASK} --lr=0.1"


@pytest.mark.parametrize(
    "config", [*({"note": text} for text in TEXTS), *NESTINGS], ids=lambda config: str(config)[:60]
)
def test_a_credential_is_known_by_its_shape_or_place(config):
    once = masked(config)
    assert SECRET not in str(once)
    assert SECRET in str(config)
    assert masked(once) == once


def test_the_rest_of_a_value_is_kept():
    assert (
        masked_text(f"s3://me:{SECRET}@bucket/a?part=1&token={SECRET}&b=2") == "s3://***@bucket/a?part=1&token=***&b=2"
    )
    assert masked({"argv": ["--token", SECRET, "--lr", "1"]}) == {"argv": ["--token", MASK, "--lr", "1"]}
    assert masked({"password": 123456}) == {"password": MASK}
    assert list(masked({"ftp://a:1@host": 1, "ftp://b:2@host": 2}).values()) == [1, 2]


def test_ordinary_settings_stay_visible():
    assert masked(VISIBLE) == VISIBLE


def test_a_deep_or_long_config_is_no_trouble():
    deep = {"token": SECRET}
    for _ in range(2000):
        deep = {"inner": deep}
    assert SECRET not in str(masked(deep))
    start = time.process_time()
    for piece in ("a", "a:", "a=", "://a:", "--a ", "eyJ-", "?", " ", "key=", '"'):
        text = piece * 10_000
        assert len(masked_text(text)) == len(text)
    assert time.process_time() - start < 5
