"""The cases of `interfaces.py`. A test checks that every command and public name is in one of these tables."""

from typing import NamedTuple

# A case has these values in place of $rows and so on.
SIZES = {
    "small": {"rows": 1000, "devices": 4, "updates": 20, "tokens": 20, "width": 32},
    "large": {"rows": 300_000, "devices": 2000, "updates": 2000, "tokens": 1000, "width": 1024},
}
# Classes that only hold values, and a module of such classes.
RECORDS = ["Aggregator", "Channel", "InputError", "Method", "Pace", "Result", "RunError", "Transform", "events"]
RECORDS += ["Trainer", "TorchTrainer"]  # a protocol, and a class that needs PyTorch: trainer_overhead.py times it
UNTIMED = {"node": "it only starts Ray, and runs until it is stopped"}


class Yardstick(NamedTuple):
    name: str
    code: str  # Python, of which the last line is the call
    is_floor: bool = False  # it does not do our job, but only what must come first, so whole processes are compared


class Case(NamedTuple):
    """A command, or Python code of which the last line is the call. Commands on several lines run side by side."""

    code: str
    yardstick: Yardstick
    needs: str = ""  # one of `PREPARATIONS`
    before: tuple[str, ...] = ()  # commands that come before each turn, and are not timed


TERMS = "interest_rate annual_income debt_to_income loan_amount term homeownership verified_income application_type"
LABEL = "--data.label_column initial_listing_status"
LOANS = f"--data.source loans.csv {LABEL}"
FLEET = f"{LOANS} --data.devices $devices --model.hidden 32 --stop.updates $updates"
NEWTON = f"--method.name newton --data.features {TERMS}"
DEATHS = "--data.source deaths.csv --data.label_column death --data.time_column futime --method.name newton"
TEXT = "--data.source titles.txt --data.task next_token --model.name transformer --data.max_tokens 1024"
ADDRESS = "127.0.0.1:$port"


def invitations(keys: str) -> tuple[str, ...]:
    """Return the commands that prepare two sites, with every party's keys under the folder `keys`."""
    invite = f"invite {{0}} --keys {keys}/server --url https://{ADDRESS} --out {keys}/{{0}}.inv"
    allow = f"policy --keys {keys}/{{0}} --auto-approve describe newton train --allow-small-cells"
    return tuple(line.format(site) for site in ("north", "south") for line in (invite, allow))


def served(command: str, keys: str = "out", helper: bool = False) -> str:
    """Return a coordinator's command, and those of its two sites."""
    lines = {"server": f"{command} {LABEL} --listen {ADDRESS} --out {keys}/study"}
    lines |= {
        site: f"join {keys}/{site}.inv --data sites/{site}.csv --group-column none" for site in ("north", "south")
    }
    flags = f"--keys {keys}/{{0}}" + (f" --helper {keys}/{{0}}.helper" if helper else "")
    return "\n".join(f"{line} {flags.format(party)}" for party, line in lines.items())


SERVE = f"serve --data.features {TERMS} --model.hidden 32 --stop.updates $updates"
BRIEFLY = "--local.batch_size 1 --local.steps 1 --data.devices 2 --data.test_share 0.1 --stop.updates 2"
# The commands that write each folder that cases read.
PREPARATIONS = {
    "run": (f"train {FLEET} --out run", "export run --out run/model.onnx"),
    "writer": (f"train {TEXT} {BRIEFLY} --method.name fedavg --out writer",),
    "personal": (f"train {FLEET} --model.personal */bias --method.name asp --out personal",),
    "kept": (*invitations("kept"), served(SERVE, "kept")),
}

READ = "import pandas as pd; frame = pd.read_csv('loans.csv')\n"
DESCRIBE = "frame.describe(), [frame[name].value_counts() for name in frame.select_dtypes(exclude='number')]"
ONNX = """import onnxruntime
session = onnxruntime.InferenceSession('run/model.onnx')
def chances():
    kinds = {given.name: given.type for given in session.get_inputs()}
    columns = {name: frame[name].fillna('').to_numpy(object) if 'string' in kind else frame[name].to_numpy(float)
               for name, kind in kinds.items()}
    return session.run(['probabilities'], columns)[0]
"""
METRICS = "from sklearn import metrics; labels = frame.initial_listing_status == 'whole'\n"
SCORE = "p = chances()[:, 1]; metrics.roc_auc_score(labels, p), metrics.log_loss(labels, p)"
FORMULA = f"y ~ {' + '.join(TERMS.split())}"
LOGIT = f"""import pandas as pd, statsmodels.formula.api as smf
frame = pd.read_csv('loans.csv', usecols={[*TERMS.split(), "initial_listing_status"]})
smf.logit({FORMULA!r}, frame.assign(y=1 * (frame.initial_listing_status == 'whole'))).fit().summary()"""
COX = """import lifelines, pandas as pd
frame = pd.get_dummies(pd.read_csv('deaths.csv').dropna(), drop_first=True)
lifelines.CoxPHFitter().fit(frame, 'futime', 'death').summary"""

PYTHON = Yardstick("Python", "pass", is_floor=True)
JAX = Yardstick("JAX", "import jax; jax.devices()", is_floor=True)
READ_AND_JAX = Yardstick("pandas, JAX", READ + JAX.code, is_floor=True)
PANDAS = Yardstick("pandas", READ + DESCRIBE)
STATSMODELS = Yardstick("statsmodels", LOGIT)
ONNX_CHANCES = Yardstick("onnxruntime", READ + ONNX + "chances()")
ONNX_SCORES = Yardstick("onnxruntime", READ + ONNX + METRICS + SCORE)
MATPLOTLIB = Yardstick(
    "Matplotlib", "from matplotlib.figure import Figure; Figure().add_subplot().figure.savefig('out/a.svg')", True
)

# A case's name is what it times, and after a colon what sets it apart.
COMMANDS = {
    "--help": Case("--help", PYTHON),
    "invite": Case(invitations("out")[0], PYTHON),
    "revoke": Case("revoke north --keys out/server", PYTHON, before=invitations("out")[:1]),
    "policy": Case("policy --keys out/north --forbid-column hiv", PYTHON),
    "approve": Case("approve --keys kept/north --list", PYTHON, "kept"),
    "audit": Case("audit --keys kept/north", PYTHON, "kept"),
    "fedscale": Case(
        "fedscale capacity trace --out out/fleet",
        Yardstick("pandas", "import pandas as pd; pd.read_pickle('capacity'), pd.read_pickle('trace')", True),
    ),
    "describe": Case(f"describe {LOANS} --out out/table", PANDAS),
    "describe: narrow": Case(
        "describe --data.source deaths.csv --data.label_column death --out out/table",
        Yardstick("pandas", "import pandas as pd; frame = pd.read_csv('deaths.csv')\n" + DESCRIBE),
    ),
    "describe: wide": Case(
        "describe --data.source trial.csv --data.label_column Group --data.device_column Clinic --out out/table",
        Yardstick(
            "pandas", "import pandas as pd\nfor _, frame in pd.read_csv('trial.csv').groupby('Clinic'): " + DESCRIBE
        ),
    ),
    "protocol": Case("protocol plan.toml --out out/protocol", STATSMODELS),
    "plan": Case(f"plan {FLEET}", READ_AND_JAX),
    "measure": Case(f"measure {LOANS}", READ_AND_JAX),
    "train": Case(f"train {FLEET} --out out/run", READ_AND_JAX),
    "train: logistic": Case(f"train {LOANS} {NEWTON} --data.group_column none --out out/fit", STATSMODELS),
    "train: cox": Case(
        f"train {DEATHS} --out out/fit",
        Yardstick("lifelines", COX),
    ),
    "compare": Case(f"compare {FLEET} --methods fedavg ssp --seeds 0 --out out/all", READ_AND_JAX),
    "report": Case("report run", MATPLOTLIB, "run"),
    "replay": Case("replay run", READ_AND_JAX, "run"),
    "predict": Case(
        "predict run loans.csv --probabilities",
        Yardstick("onnxruntime", READ + ONNX + "print(pd.DataFrame(chances()).to_csv(index=False))"),
        "run",
    ),
    "evaluate": Case("evaluate run loans.csv", ONNX_SCORES, "run"),
    "export": Case("export run --out out/model.onnx", JAX, "run"),
    "generate": Case("generate writer manager --max-tokens $tokens", JAX, "writer"),
    "serve, join": Case(served(SERVE), READ_AND_JAX, before=invitations("out")),
    "serve, join: logistic": Case(served(f"serve {NEWTON}"), STATSMODELS, before=invitations("out")),
    "describe, join": Case(served(f"describe --data.features {TERMS}"), PANDAS, before=invitations("out")),
    "serve, join, helper": Case(
        served(f"serve {NEWTON} --privacy.secure_sum 2", helper=True)
        + "\nhelper --keys out/helper --listen 127.0.0.1:$helper_port",
        STATSMODELS,
        before=invitations("out")
        + tuple(
            f"invite {party} --keys out/helper --url https://127.0.0.1:$helper_port --out out/{party}.helper"
            for party in ("server", "north", "south")
        ),
    ),
}

CONFIG = """config = fs.Config(
    data={'source': 'loans.csv', 'label_column': 'initial_listing_status', 'devices': $devices},
    model={'hidden': [32]}, stop={'updates': $updates})
"""
FRAME = READ + "data = fs.from_frame(frame, 'initial_listing_status')\n"
MODEL = READ + "model = fs.load_model('run')\n"
ARRAYS = "import numpy as np; x = np.random.default_rng(0).normal(size=($rows, 100)); y = x[:, :7].argmax(axis=1)\n"
WEIGHTS = """import jax, jax.numpy as jnp, optax
w, stack = jnp.eye($width), jax.random.normal(jax.random.key(0), (16, $width, $width))
loss, sgd = lambda w, x: jnp.mean(jnp.tanh(x[:32] @ w) ** 2), optax.sgd(0.1)
"""
TRAINER = """import numpy as np
class Decay:
    examples, weights = 100, {'weight': np.ones(($width, $width), np.float32)}
    def get_weights(self): return self.weights
    def set_weights(self, weights): self.weights = weights
    def train(self, steps): self.weights['weight'] *= 0.99 ** steps
"""
COORDINATOR = f"""import subprocess, sys
serve = 'serve --keys out/server --listen {ADDRESS} --method.name fedavg --stop.updates $updates --out out/study'
subprocess.Popen([sys.executable, '-m', 'fedjax_ssp', *serve.split()])
"""


def jitted(expression: str) -> str:
    """Return code that compiles an expression of `w` and `stack`, and then computes it 100 times."""
    call = "jax.block_until_ready(f(w, stack))"
    return f"{WEIGHTS}f = jax.jit(lambda w, stack: {expression}); {call}\nfor _ in range(100): {call}"


def against_jax(ours: str, by_hand: str) -> Case:
    return Case(jitted(ours), Yardstick("plain JAX", jitted(by_hand)))


def encoded(compressor: str) -> str:
    return f"(channel := fs.{compressor}).encode(stack[0], channel.init(0 * w), jax.random.key(0))[0]"


def against_pandas(path: str, reading: str) -> Case:
    setup = f"import pandas as pd; path = {path!r}\n"  # which we import too, but only when we meet a table
    return Case(
        setup + "fs.load_data(fs.Config(data={'source': path, 'label_column': 'initial_listing_status'}))",
        Yardstick("pandas", f"{setup}pd.{reading}"),
    )


FUNCTIONS = {
    "fs.Config, config.replace": Case("fs.Config(stop={'updates': $updates}).replace(seed=1)", PYTHON),
    "fs.load_config": Case("fs.load_config('run/config.toml')", PYTHON, "run"),
    "fs.get_method, fs.chain": Case(
        "fs.chain(fs.get_method('nowait_plus', fs.Config().method), fs.Transform('none'))", JAX
    ),
    "fs.load_data": against_pandas("loans.csv", "read_csv(path)"),
    "fs.load_data: spreadsheet": against_pandas("sheet.csv", "read_csv(path, sep=';', decimal=',')"),
    "fs.load_data: Parquet": against_pandas("loans.parquet", "read_parquet(path)"),
    "fs.from_frame": Case(FRAME.strip(), Yardstick("pandas", READ, is_floor=True)),
    "fs.from_arrays": Case(
        ARRAYS + "fs.from_arrays(x, y, device=np.arange($rows) % $devices)", Yardstick("NumPy", ARRAYS, is_floor=True)
    ),
    "fs.describe": Case(FRAME + "fs.describe(data)", PANDAS),
    "fs.protocol": Case("fs.protocol('plan.toml', out='out/protocol')", STATSMODELS),
    "fs.plan": Case(CONFIG + "fs.plan(config=config)", READ_AND_JAX),
    "fs.train": Case(CONFIG + "fs.train(config=config)", READ_AND_JAX),
    "fs.train: arrays": Case(
        ARRAYS + "config = fs.Config(data={'devices': $devices}, model={'hidden': [32]}, stop={'updates': $updates})\n"
        "fs.train(data=fs.from_arrays(x, y), config=config)",
        Yardstick("NumPy, JAX", ARRAYS + JAX.code, is_floor=True),
    ),
    "fs.train: trainers": Case(
        TRAINER + "fs.train(trainers=[Decay(), Decay()], config=fs.Config(stop={'updates': $updates}))",
        JAX,
    ),
    "fs.join": Case(
        TRAINER + COORDINATOR + "fs.join('out/north.inv', Decay(), keys='out/north')",
        JAX,
        before=invitations("out")[:1],
    ),
    "fs.FlowerTrainer": Case(
        "import numpy as np\nclass Client:\n    def fit(self, parameters, config): return parameters, 1, {}\n"
        "fs.FlowerTrainer(Client(), parameters=[np.zeros(($width, $width))]).train($updates)",
        Yardstick("NumPy", "import numpy", is_floor=True),
    ),
    "fs.compare": Case(CONFIG + "fs.compare(config=config, methods=['fedavg', 'ssp'], seeds=[0])", READ_AND_JAX),
    "fs.figures": Case("fs.figures('run')", MATPLOTLIB, "run"),
    "fs.load_model, fs.TrainedModel": Case("fs.load_model('run')", JAX, "run"),
    "fs.evaluate": Case(FRAME + "model = fs.load_model('run')\nfs.evaluate(model, data)", ONNX_SCORES, "run"),
    "model.outputs": Case(MODEL + "model.outputs(frame)", ONNX_CHANCES, "run"),
    "model.predict": Case(MODEL + "model.predict(frame)", ONNX_CHANCES, "run"),
    "model.probabilities": Case(MODEL + "model.probabilities(frame)", ONNX_CHANCES, "run"),
    "model.predict: 100 single rows": Case(
        MODEL + "frame = frame[:1]; model.predict(frame)\nfor _ in range(100): model.predict(frame)",
        Yardstick("onnxruntime", READ + ONNX + "frame = frame[:1]; chances()\nfor _ in range(100): chances()"),
        "run",
    ),
    "model.risks": Case(
        "import pandas as pd; frame = pd.read_csv('deaths.csv'); model = fs.load_model('out/cox')\nmodel.risks(frame)",
        Yardstick("pandas, JAX", "import pandas as pd; pd.read_csv('deaths.csv')\n" + JAX.code, is_floor=True),
        before=(f"train {DEATHS} --model.risk_at 1000 --out out/cox",),
    ),
    "model.for_device": Case("model = fs.load_model('personal')\nmodel.for_device(1)", JAX, "personal"),
    "model.export": Case("model = fs.load_model('writer')\nmodel.export('out/model')", JAX, "writer"),
    "model.export_adapter": Case(
        "model = fs.load_model('out/tuned')\nmodel.export_adapter('out/adapter')",
        JAX,
        "writer",
        before=(
            "export writer --out out/base",
            f"train --data.source titles.txt --data.task next_token --data.max_tokens 64 {BRIEFLY}"
            " --model.pretrained out/base --method.name fedavg --out out/tuned",
        ),
    ),
    "model.generate": Case("model = fs.load_model('writer')\nmodel.generate('manager', $tokens)", JAX, "writer"),
    "fs.aggregate": against_jax(
        "fs.aggregate(w, stack, stack[:, 0, 0])", "w + jnp.tensordot(stack[:, 0, 0], stack, 1)"
    ),
    "fs.local_steps": against_jax(
        "fs.local_steps(loss, sgd, w, stack[:4]).params",
        "jax.lax.scan(lambda w, x: (w - 0.1 * jax.grad(loss)(w, x), None), w, stack[:4])[0]",
    ),
    "fs.replace_if_better": against_jax(
        "fs.replace_if_better(loss, w, stack[0], stack[1])[0]",
        "jnp.where(loss(w + stack[0], stack[1]) < loss(w, stack[1]), w + stack[0], w)",
    ),
    "fs.clip": against_jax("fs.clip(stack, 1.0)", "stack * jnp.minimum(1, 1 / jnp.linalg.norm(stack))"),
    "fs.orthogonalise": against_jax(
        "fs.orthogonalise(stack[0])",
        "optax.contrib.scale_by_muon().update(stack[0], optax.contrib.scale_by_muon().init(w))[0]",
    ),
    "fs.eden": against_jax(encoded("eden()"), "jnp.round(stack[0] * 2).astype(jnp.int8)"),
    "fs.top_k": against_jax(encoded("top_k()"), "jax.lax.top_k(jnp.abs(stack[0]).ravel(), w.size // 20)"),
    "fs.sparse": against_jax(encoded("sparse()"), "jax.lax.top_k(jnp.abs(stack[0]).ravel(), w.size // 64)"),
    "fs.Clock": Case(
        "list(fs.Clock(fs.Pace(threshold=2), [1 + n % 20 for n in range($devices)]).until(updates=$updates))", PYTHON
    ),
}
CASES = COMMANDS | FUNCTIONS
