"""What a new user does first: fine-tune a classifier, add LoRA, save, reload and export."""

import copy
from pathlib import Path

import pytest
import torch
import transformers as hf
from support.devices import assert_same, run_python

import hitorch

peft = pytest.importorskip("peft")

TOLERANCE = {"atol": 1e-4, "rtol": 1e-3}
IDS = torch.randint(1, 32, (8, 6), generator=torch.Generator().manual_seed(0))
DATA = {
    "input_ids": IDS,
    "attention_mask": (torch.arange(6) < torch.tensor([[6], [4]] * 4)).long(),
    "labels": (IDS[:, 0] > 15).long(),
}
EXAMPLES = [{name: column[row] for name, column in DATA.items()} for row in range(8)]


def classifier(dropout=0.0):
    config = hf.BertConfig(
        vocab_size=32,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=8,
        initializer_range=0.3,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
    )
    torch.manual_seed(0)
    return hf.BertForSequenceClassification(config)


def with_lora(model):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=2))


def batch_on(device, rows=slice(4), data=DATA):
    return {name: column[rows].to(device) for name, column in data.items()}


def logits_of(model, data=DATA):
    with torch.no_grad():
        return model.eval()(**batch_on(model.device, data=data)).logits


def trainer_for(model, folder, **options):
    options = {"learning_rate": 1e-2, "max_steps": 4, "save_strategy": "no", **options}
    arguments = hf.TrainingArguments(
        folder,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        logging_steps=1,
        disable_tqdm=True,
        report_to=[],
        **options,
    )
    return hf.Trainer(model, arguments, train_dataset=EXAMPLES, eval_dataset=EXAMPLES)


def losses_of(trainer, **options):
    trainer.train(**options)
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


def train_in_a_loop(model, compile=lambda step: step, data=DATA, lr=1e-2):
    trained = [each for each in model.train().parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=lr)
    schedule = hf.get_linear_schedule_with_warmup(optimizer, 1, 6)

    @compile
    def step(batch):
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        schedule.step()
        return loss

    return [step(batch_on(model.device, slice(n, n + 4), data)) for n in (0, 4, 0, 4, 0)]


def test_trainer_follows_the_cpu(tmp_path):
    on_cpu = trainer_for(classifier(), tmp_path, use_cpu=True)
    expected = losses_of(on_cpu), on_cpu.predict(EXAMPLES).predictions
    assert on_cpu.model.device.type == "cpu"

    trainer = trainer_for(classifier(), tmp_path)
    assert_same(losses_of(trainer), expected[0], **TOLERANCE)
    assert trainer.model.device.type == "jax"
    assert_same(*map(torch.tensor, (trainer.predict(EXAMPLES)[0], expected[1])), **TOLERANCE)

    trainer.save_model(tmp_path)
    for device in ("cpu", "jax"):
        loaded = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path, device_map=device)
        assert loaded.device.type == device
        assert_same(logits_of(loaded), logits_of(trainer.model))


@pytest.mark.full
@pytest.mark.parametrize("adapt", [lambda model: model, with_lora], ids=["whole", "lora"])
def test_trainer_resumes_with_the_same_dropout(adapt, tmp_path):
    def trainer():
        return trainer_for(adapt(classifier(0.3)), tmp_path, save_strategy="steps", save_steps=2)

    # Another engine would compile the two runs from different steps on, and sum in another order.
    with hitorch.engine("stepwise"):
        uninterrupted = losses_of(trainer())
        resumed = losses_of(trainer(), resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert torch.equal(resumed, uninterrupted)


@pytest.mark.full
@pytest.mark.parametrize(
    ("options", "atol"),
    [
        ({"bf16": True}, 3e-2),
        ({"fp16": True}, 3e-3),
        ({"gradient_checkpointing": True, "gradient_accumulation_steps": 2}, 1e-4),
    ],
    ids=["bf16", "fp16", "checkpointing"],
)
def test_trainer_options(options, atol, tmp_path):
    in_float32 = {name: value for name, value in options.items() if not name.endswith("16")}
    expected = losses_of(trainer_for(classifier(), tmp_path, use_cpu=True, **in_float32))
    actual = losses_of(trainer_for(classifier(), tmp_path, **options))
    assert_same(actual, expected, atol=atol, rtol=0)


@pytest.mark.full
@pytest.mark.parametrize(
    "start",
    [
        "from transformers import Trainer; import hitorch",
        "import hitorch; hitorch.treat_cuda_as_jax()",
    ],
    ids=["imported late", "as cuda"],
)
def test_trainer_in_a_new_process(start, tmp_path):
    expected = losses_of(trainer_for(classifier(), tmp_path, use_cpu=True))
    printed = run_python(f"""
        {start}
        import runpy, sys
        sys.path.append({str(Path(__file__).parents[2])!r})
        tests = runpy.run_path({__file__!r})
        trainer = tests["trainer_for"](tests["classifier"](), {str(tmp_path)!r})
        print(*tests["losses_of"](trainer).tolist(), trainer.model.device)
    """)
    *losses, device = printed.splitlines()[-1].split()
    assert device == "jax:0"
    assert_same(torch.tensor([float(each) for each in losses]), expected, **TOLERANCE)


def test_layers_that_have_hub_kernels_keep_their_own_code(tmp_path):
    sizes = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 8}
    config = hf.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    model = hf.LlamaForCausalLM(config).eval()
    model.save_pretrained(tmp_path)
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="jax").train().eval()
    with torch.no_grad():
        assert_same(hitorch.jit(loaded)(IDS.to("jax")).logits, model(IDS).logits)


@pytest.mark.full
def test_compiled_loop_follows_the_cpu():
    reference, model = classifier(), classifier().to("jax")
    assert_same(train_in_a_loop(model, hitorch.jit), train_in_a_loop(reference), **TOLERANCE)
    assert_same(logits_of(model), logits_of(reference), **TOLERANCE)


def walk_through(base, data, folder, lr):
    """LoRA on the device and on the CPU, then from the saved adapter to an exported program."""
    reference = with_lora(copy.deepcopy(base))
    model = with_lora(copy.deepcopy(base).to("jax"))
    losses = train_in_a_loop(model, hitorch.jit, data, lr)
    assert_same(losses, train_in_a_loop(reference, data=data, lr=lr), **TOLERANCE)
    assert losses[4] < losses[0]
    expected = logits_of(reference, data)

    model.save_pretrained(folder / "adapter")
    reloaded = peft.PeftModel.from_pretrained(copy.deepcopy(base).to("jax"), folder / "adapter")
    assert {each.device.type for each in reloaded.parameters()} == {"jax"}
    assert_same(logits_of(reloaded, data), expected, **TOLERANCE)
    merged = reloaded.merge_and_unload()
    assert_same(logits_of(merged, data), expected, **TOLERANCE)

    inputs = {name: column for name, column in data.items() if name != "labels"}
    sizes = {name: {0: torch.export.Dim.DYNAMIC} for name in inputs}
    program = torch.export.export(merged, (), batch_on("jax", data=inputs), dynamic_shapes=sizes)
    hitorch.export.save(program, folder / "classifier.hitorch")
    served = hitorch.export.load(folder / "classifier.hitorch")
    assert_same(served(**batch_on("jax", slice(3), inputs))["logits"], expected[:3], **TOLERANCE)


def test_lora_from_training_to_export(tmp_path):
    walk_through(classifier(), DATA, tmp_path, lr=1e-2)


@pytest.mark.full
def test_lora_on_a_pretrained_model(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = hf.AutoModelForSequenceClassification.from_pretrained(
        name, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    )
    texts = [
        f"{subject} was {verdict}"
        for subject in ("It", "The film", "That long book", "Dinner")
        for verdict in ("awful", "a delight")
    ]
    data = hf.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    walk_through(model, {**data, "labels": torch.tensor([0, 1] * 4)}, tmp_path, lr=3e-3)
