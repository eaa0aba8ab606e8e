import json

import pytest

from rollwatch.processors.masking import MASK, excerpt, mask, masked_fields, names_a_secret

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
        ("redis-cli -h db -a {} ping", "hunter2"),
        ("user=me pw={}", "hunter2"),
        ("huggingface_hub.login('{}')", KEY),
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


NAMED_FORMS = r"""
Authorization: Token @ was refused
Authorization: @
authorization: SSWS @
Proxy-Authorization: Negotiate @
Authorization: Digest username="me", response="@"
Authorization: AWS4-HMAC-SHA256 Credential=a/b, SignedHeaders=host;date, Signature=@
{'Authorization': 'Custom @'}
[(b'authorization', b'Token @'), (b'accept', b'*/*')]
send: b'GET / HTTP/1.1\r\nX-Api-Key: @\r\n'
Ocp-Apim-Subscription-Key: @
PRIVATE-TOKEN: @
Cookie: theme=dark; session=@; id=@
Set-Cookie: sid=@; Path=/; HttpOnly
headers={'Cookie': 'a=b; session=@'}
cookies={'session': '@'}
api_key=b'@'
api_key=bytearray(b'@')
api_key=SecretStr('@')
SecretStr('@')
api_keys=['@', '@']
api_keys=[@, @]
api_keys=('@',)
api_keys={'openai': '@', 'others': ['@']}
API_KEYS=@,@
env={'OPENAI_KEY': '@'}
JUDGE_KEY=@
judge_key='@'
declare -x HF_TOKEN_WRITE="@"
OPENAI_API_KEY_2=@
PGPASSWORD=@
DB_PASS=@
GITHUB_PAT=@
SECRET_KEY_BASE=@
ENV HF_TOKEN @
[('HF_TOKEN', '@')]
os.environ.setdefault("HF_TOKEN", "@")
{'name': 'HF_TOKEN', 'value': '@'}
credentials='@'
credentials=Credentials(user='me', key='@')
auth=('me', '@')
HTTPBasicAuth('me', '@')
Namespace(lr=1e-06, hf_token='@', wandb_key='@')
{"clientSecret":"@","accessToken":"@","privateKey":"@"}
api_key: str = "@"
:password => "@"
<password>@</password>
Server=db;Uid=me;Pwd=@;
password='it"s @'
password="a\"b @"
password=a&b;@
password='$@'
passphrase: correct horse @
Invalid API key: @
Incorrect API key provided: @
the password is @
Invalid token '@'
| api_key   | @ |
https://example.org/a?access_token=@&b=1
next=a%3Fapi_key%3D@
curl -H "X-Auth-Token: @" https://example.org
curl -u me:@ https://example.org
['curl', '--user', 'me:@']
curl -b 'a=b; sid=@'
curl --cookie sid=@
docker login -u me -p @
wandb login @
mysql -u me -p@
<RequestsCookieJar[<Cookie sid=@ for example.org/>]>
Set-Cookie: theme=dark; Secure; sid=@
train.py --api_keys @ @ --lr 1
train.py --openai-key @ --credentials @ +judge.api_key=@
['train.py', '--api-keys', '@']
machine example.org login me password @
""".strip().splitlines()
YAML_FORMS = [
    "api_keys:\n- @\n- '@'\nlr: 1",
    "judge:\n  credentials:\n    openai: @\n  lr: 1",
    "password: |\n  @\n  @\nlr: 1",
    "- name: HF_TOKEN\n  value: @",
    "{'api_keys': [\n    '@',\n    '@',\n]}",
]


@pytest.mark.parametrize("spell", [str, repr, json.dumps, lambda text: json.dumps(repr(text))])
@pytest.mark.parametrize("form", NAMED_FORMS + YAML_FORMS)
def test_a_plainly_named_secret_is_masked_however_often_it_was_quoted(form, spell):
    masked = mask(spell(form.replace("@", "zzQQ01abcdefghijkl")))
    assert "zzQQ" not in masked
    assert "ghijkl" not in masked
    assert mask(masked) == masked


@pytest.mark.parametrize(
    "form",
    [
        "Authorization: Token {} was refused",
        "{{'Cookie': '{}', 'Accept': '*/*'}}",
        "Namespace(api_keys=['{0}', '{0}'], lr=1)",
        "[('HF_TOKEN', '{}'), ('HOME', '/root')]",
        "credentials={{'judge': '{}'}}, model='small'",
        "judge:\n  api_keys:\n  - {}\n  model: small",
        "logged in with password '{}' at noon",
        "a?api_key={}&page=2",
    ],
)
def test_the_text_around_a_named_secret_is_kept(form):
    assert mask(form.format("hunter2")) == form.format(MASK)


@pytest.mark.parametrize("name", ["HF_TOKEN", "MYTOKEN", "JUDGE_KEY", "apiKeys", "PGPASSWORD", "MYSQL_PWD", "Cookie"])
def test_a_name_says_that_it_is_a_secrets(name):
    assert names_a_secret(name)


@pytest.mark.parametrize(
    "name",
    ["PWD", "OLDPWD", "SSH_AUTH_SOCK", "HF_TOKEN_PATH", "TOKENIZERS_PARALLELISM", "PROMPT_KEY", "EOS_TOKEN", "author"],
)
def test_a_name_only_looks_like_a_secrets(name):
    assert not names_a_secret(name)


@pytest.mark.parametrize(
    "text",
    [
        "{'num_tokens': 12345678.0, 'loss_per_token': 0.123456789, 'max_new_tokens': 512}",
        "step:3 - timing_per_token:0.00012345678 - perf/ms/token:1.2345678e-05 - perf/token:np.float64(0.5)",
        "eos_token='<|endoftext|>', pad_token: [PADDING], hub_token=<HUB_TOKEN>, api_key=None",
        "hf_hub_download() failed in hf_quantizer, task-specific-fine-tuning-recipe",
        f"wandb: loading /cache/snapshots/{HEX}/config.json",
        f"at commit {HEX}",
        "prompt_key='prompt', reward_key=score, sort_key: length, judge_key='verdict', max_tokens=16384",
        f"cache_key={HEX} tokenizer=Qwen2TokenizerFast key: Qwen2ForCausalLM",
        "KeyError: 'rollout_log_probs'",
        "Missing key(s) in state_dict: 'model.layers.0.weight', unexpected keys: ['lm_head.weight']",
        "dict_keys(['token', 'logprobs']), missing ['HF_TOKEN', 'WANDB_API_KEY']",
        "{'tokens': ['Therefore', 'something'], 'pass@1': 0.5, 'pass': True, 'reward/password': 0.25}",
        "client = OpenAI(api_key=api_key, token=os.getenv('HF_TOKEN'), auth=self.auth)",
        "Invalid credentials: please log in. The forward pass: completed",
        "PWD=/home/me/work SSH_AUTH_SOCK=/tmp/agent HF_TOKEN=$HF_TOKEN",
        "Cookies: Each packet has 12, so 72 cookies * $0.25/cookie = $18. Pass `add_to_git_credential=True` here",
        "SyntaxError: unexpected token: identifier",
        "train.py --use_auth_token --learning_rate 1e-6",
        "tcp://10.0.0.1:29500 and https://example.org:8000/v1/me@home",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert mask(text) == text


def test_colour_codes_hide_no_secret_and_are_otherwise_kept():
    line = "\x1b[33m{}\x1b[0m=\x1b[32m'hunter2'\x1b[0m"
    assert (mask(line.format("api_key")), mask(line.format("name"))) == (f"api_key='{MASK}'", line.format("name"))


def test_a_known_secret_is_masked_whatever_its_shape():
    assert mask("a plain old thing, a", ["plain old", "a"]) == f"a {MASK} thing, a"


def test_no_cut_shows_part_of_a_secret():
    for place in range(0, 1300, 7):
        assert "hunter2" not in excerpt(f"hf_{'A' * place} https://me:{'hunter2' * 5}@host " + "x" * 2000, 100)
        assert "hunter2" not in excerpt(f"{' ' * place}https://me:{'hunter2' * 5}@host", 100)


@pytest.mark.parametrize(
    "loop",
    [
        *("hf_a", "-eyJ", "://a:", "--", "token ", "token....", "http://hook.", "key=\\", "key=", "keys=[", "token("),
        *("auth={'", "cookie: a=b;", "keys:\n ", "key", "token='", "curl -u", "docker login ", "auth=[a:", "auth=a("),
    ],
)
def test_looping_output_is_masked_in_linear_time(loop):
    assert mask(loop * 30_000 + f"\n hook key hf_{KEY}").endswith(MASK)


def test_logged_values_are_masked_by_their_name_and_by_their_text():
    fields = {"loss": 0.5, "hub_token": "plainword", "eos_token": "<|im_end|>", "env": {"args": [f"hf_{KEY}", 1]}}
    assert masked_fields(fields) == fields | {"hub_token": MASK, "env": {"args": [MASK, 1]}}


def test_a_logged_value_is_named_by_its_parents_and_by_the_item_before_it():
    def fields(secret):
        return {
            "credentials": {"judge": secret},
            "api_keys/judge": [secret],
            "argv": ["train.py", "--password", secret, "--lr", "1"],
            "headers": [("Cookie", secret)],
            "env": [{"name": "HF_TOKEN", "value": secret}],
        }

    assert masked_fields(fields("hunter2")) == fields(MASK)
