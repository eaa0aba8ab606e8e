import pytest

from rollwatch.processors.masking import MASK, excerpt, mask, masked_fields

KEY = "Zq7" * 12
HEX = "0123456789abcdef0123456789abcdef01234567"


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("401 for {}.", f"hf_{KEY}"),
        ("'one\\n{}'", f"hf_{KEY}"),
        ("Incorrect API key provided: {}", f"sk-proj-{KEY}"),
        ("({})", f"sk-ant-api03-{KEY}"),
        ("{}", f"wandb_v1_{KEY}"),
        ("{}", f"ghp_{KEY}"),
        ("id {} is denied", "AKIA" + "AB12" * 4),
        ("{}", f"eyJ{KEY}.eyJ{KEY}.{KEY}"),
        ("+ wandb login {}", HEX),
        ("export WANDB_API_KEY={}", HEX),
        ("AWS_SECRET_ACCESS_KEY={} python", f"{KEY}/+a"),
        ("train.py --token {} --lr 1", "plainword"),
        ("train.py --hub_token={} --lr 1", KEY),
        ("['train.py', '--api-key', '{}', '--lr']", KEY),
        ('{{"hub_token": "{}", "lr": 1}}', KEY),
        ('"{{\\"api_key\\": \\"{}\\"}}"', KEY),
        ("{{'password': '{}'}}", "two words"),
        ("os.environ['HF_TOKEN'] = '{}'", KEY),
        ("  wandb_key ............ {}", KEY),
        ("db_password: {}", "hunter2"),
        ("'Authorization': 'Basic {}'", KEY),
        ("sent Bearer {} twice", KEY),
        ("redis://:{}@host:6379/0", "p@ss"),
        ("https://me:{}@example.org/x", "hunter2"),
        ("https://{}@example.org/x.git", KEY),
        ("https://example.org/a?X-Amz-Signature={}&b=1", KEY),
        ("https://hooks.slack.com/{}", f"services/T1/B2/{KEY}"),
        ("https://ptb.discord.com/api/webhooks/{}", f"12/{KEY}"),
        ("Max retries exceeded with url: /services/{} (Caused by", f"T1/B2/{KEY}"),
        ("-----BEGIN RSA PRIVATE KEY-----{}-----END", f"\n{KEY}\n{KEY}\n"),
    ],
)
def test_a_secret_is_masked_and_nothing_else(text, secret):
    masked = mask(text.format(secret))
    assert masked == text.format(MASK)
    assert mask(masked) == masked


@pytest.mark.parametrize(
    "text",
    [
        "{'num_tokens': 12345678.0, 'loss_per_token': 0.123456789, 'max_new_tokens': 512}",
        "step:3 - timing_per_token:0.00012345678 - perf/ms/token:1.2345678e-05 - perf/token:np.float64(0.5)",
        "eos_token='<|endoftext|>', pad_token: [PADDING], hub_token=<HUB_TOKEN>, api_key=None",
        "hf_hub_download() failed in hf_quantizer, task-specific-fine-tuning-recipe",
        f"wandb: loading /cache/snapshots/{HEX}/config.json",
        f"at commit {HEX}",
        "SyntaxError: unexpected token: identifier",
        "train.py --use_auth_token --learning_rate 1e-6",
        "tcp://10.0.0.1:29500 and https://example.org:8000/v1/me@home",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert mask(text) == text


def test_a_known_secret_is_masked_whatever_its_shape():
    assert mask("a plain old thing, a", ["plain old", "a"]) == f"a {MASK} thing, a"


def test_no_cut_shows_part_of_a_secret():
    for place in range(0, 1300, 7):
        assert "hunter2" not in excerpt(f"hf_{'A' * place} https://me:{'hunter2' * 5}@host " + "x" * 2000, 100)
        assert "hunter2" not in excerpt(f"{' ' * place}https://me:{'hunter2' * 5}@host", 100)


@pytest.mark.parametrize("loop", ["hf_a", "-eyJ", "://a:", "--", "token ", "token....", "http://hook.", "key=\\"])
def test_looping_output_is_masked_in_linear_time(loop):
    assert mask(loop * 30_000 + f"\n hook key hf_{KEY}").endswith(MASK)


def test_logged_values_are_masked_by_their_name_and_by_their_text():
    fields = {"loss": 0.5, "hub_token": "plainword", "eos_token": "<|im_end|>", "env": {"args": [f"hf_{KEY}", 1]}}
    assert masked_fields(fields) == fields | {"hub_token": MASK, "env": {"args": [MASK, 1]}}
