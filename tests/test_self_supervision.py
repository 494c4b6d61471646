"""Strong views against torchvision, pretraining, the learning paths and the regulariser."""

import contrast_script
import numpy as np
import pytest
import torch
from contrast_script import CPU, LABELS, images, network
from safetensors.torch import load_file
from scipy.stats import ks_2samp
from test_trained_runs import torchrun
from test_training import Interrupt, assert_equal
from torch import nn
from torch.testing import assert_close
from torchvision import transforms
from torchvision.transforms import functional as reference

from noisyrep import InputError
from noisyrep.data.parts import Preprocessing
from noisyrep.models.networks import make_network
from noisyrep.models.representation import represent
from noisyrep.ssl.augmentation import Draws, apply_draws, strong_views
from noisyrep.ssl.contrastive import info_nce
from noisyrep.ssl.structure import structure_loss
from noisyrep.training.callbacks import Callback
from noisyrep.training.classifier import train_classifier
from noisyrep.training.loop import train
from noisyrep.training.pretraining import pretrain_encoder
from noisyrep.training.regulariser import StructureRegulariser

each_method = pytest.mark.parametrize("method", ["simclr", "moco"])


def one_by_one(image, draws):
    x = reference.resized_crop(image, *draws.patch.int().tolist(), list(image.shape[1:]))
    x = reference.hflip(x) if draws.mirror else x
    for kind in draws.order.tolist() if draws.jitter else ():
        adjust = getattr(reference, f"adjust_{('brightness', 'contrast', 'saturation', 'hue')[kind]}")
        x = adjust(x, draws.amounts[kind].item())
    return reference.rgb_to_grayscale(x, 3) if draws.grey else x


@pytest.mark.parametrize("shape", [(32, 32), (9, 40)])
def test_the_same_draws_give_torchvisions_pixels(shape):
    torch.manual_seed(0)
    x, draws, steps = torch.rand(200, 3, *shape), Draws.random(200, *shape), Preprocessing(32)
    x[:10], x[10:20], x[20:40] = x[:10, :1], 0, x[20:40].round()  # grey, black and fully saturated
    theirs = torch.stack([one_by_one(image, draws[row]) for row, image in enumerate(x)])
    normalise = transforms.Normalize(steps.mean, steps.std)
    assert_close(apply_draws(normalise(x), draws, steps), normalise(theirs), atol=2e-4, rtol=0)


@pytest.mark.parametrize("shape", [(32, 32), (9, 40)])
def test_the_draws_have_torchvisions_distributions(shape):
    torch.manual_seed(0)
    ours, image, factor = Draws.random(2000, *shape), torch.zeros(3, *shape), (0.6, 1.4)
    patches = [transforms.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(2000)]
    amounts = [
        transforms.ColorJitter.get_params(factor, factor, factor, (-0.1, 0.1))[1:] for _ in range(2000)
    ]
    for own, theirs in ((ours.patch, patches), (ours.amounts, amounts)):
        assert ks_2samp(own, np.array(theirs), method="asymp").pvalue.min() > 0.001


def test_each_copy_gets_its_own_view_and_the_input_is_left_alone():
    x = torch.rand(1, 3, 8, 8).repeat(50, 1, 1, 1)
    assert len(strong_views(x).unique(dim=0)) == 50 and len(x.unique(dim=0)) == 1


def pretrained(method="simclr", *callbacks, **changes):
    settings = {"epochs": 3, "method": method, "batch_size": 16, "callbacks": callbacks, **CPU}
    return pretrain_encoder(network, images(), **settings | changes)


@each_method
def test_pretraining_resumes_exactly_and_the_monitor_changes_nothing(method, tmp_path):
    monitor = (images(), LABELS), (images(), np.array(["a", "b", "c"])[LABELS].tolist())
    with pytest.raises(KeyboardInterrupt):
        pretrained(method, Interrupt(3), out=tmp_path, monitor=(monitor[1],) * 2)
    resumed, unbroken = pretrained(method, out=tmp_path, monitor=(monitor[0],) * 2), pretrained(method)
    assert_equal(resumed.model, unbroken.model)
    assert resumed.epoch == 3 and resumed.log["knn_accuracy"].min() > 0.9
    with pytest.raises(InputError, match="differs in temperature"):
        pretrained(method, out=tmp_path, options={"temperature": 0.3})


@each_method
def test_pretraining_in_bf16(method):
    assert np.isfinite(pretrained(method, epochs=1, precision="bf16").log["train_loss"]).all()


def test_moco_averages_queues_and_shuffles():
    steps = []

    class Witness(Callback):
        order = 85

        def before_batch(self):
            moco = self.learn.mo_co
            weights = [each.body[0].weight.detach().clone() for each in (self.learn.model, moco.key_network)]
            steps.append((*weights, moco.keys, moco.queue))

        def after_train(self):
            moco, order = self.learn.mo_co, (torch.arange(16) % 4).argsort(stable=True)
            x = torch.randn(8, 3, 8, 8).repeat(2, 1, 1, 1)  # unshuffled, each shares a group with its copy
            assert not torch.allclose(*moco._keys(x, 4, order).chunk(2), atol=1e-2)
            assert_close(moco._keys(x, 1, order), moco.key_network(x))  # each key comes back to its own row

    pretrained("moco", Witness(), epochs=1, options={"queue": 24, "momentum": 0.9})
    assert len(steps) == 4  # of 16 images; the last 6 are dropped
    (_, old_key, first, _), (query, key, second, _), (*_, queue) = steps[:3]
    assert_close(key, 0.9 * old_key + 0.1 * query)
    assert_close(queue, torch.cat([second, first[:8]]))
    assert not torch.allclose(key, query)


def test_two_ranks_give_the_loss_and_gradients_of_one_process(tmp_path):
    result = torchrun(tmp_path, contrast_script.__file__, tmp_path)
    assert result.returncode == 0, result.stderr[-3000:]
    alone = contrast_script.jobs()
    assert all(value.abs().max() > 0.01 for value in alone.values())
    first, second = (load_file(tmp_path / f"rank-{rank}.safetensors") for rank in (0, 1))
    assert torch.equal(
        first.pop("weights"), second.pop("weights")
    )  # of a regularised network with batch norm
    assert_close([first, second], [alone, alone], atol=2e-5, rtol=1e-3)


@pytest.fixture(scope="module")
def start():
    return pretrained().model


def classifier(*callbacks, data=None, **changes):
    settings = {"epochs": 3, "batch_size": 16, "callbacks": callbacks, **CPU} | changes
    return train_classifier(network, data or (images(), LABELS), (images(), LABELS), **settings)


@pytest.mark.parametrize("method", ["ce", "dividemix"])
@pytest.mark.parametrize("path", ["finetune", "frozen", "cached"])
def test_only_fine_tuning_changes_the_body(path, method, start):
    before = {name: value.clone() for name, value in start.state_dict().items()}
    run = classifier(path=path, encoder=start, method=method, lr=0.1)
    [x] = images().batches([torch.arange(70)], augment=False)
    assert (run.model(x).argmax(1).numpy() == LABELS).mean() == pytest.approx(run.log["accuracy"].iloc[-1])
    assert run.log["accuracy"].iloc[-1] > 0.9 and all(each.requires_grad for each in run.model.parameters())
    for member in getattr(run.model, "members", [run.model]):
        same = [
            torch.equal(value, before[f"body.{name}"]) for name, value in member.body.state_dict().items()
        ]
        assert same == [path != "finetune"] * len(same)
    assert_close(dict(start.state_dict()), before, rtol=0, atol=0)


def test_the_frozen_path_is_the_cached_one_with_augmentation(start):
    def head(path, **steps):
        return classifier(data=(images(**steps), LABELS), path=path, encoder=start).model.head.weight

    assert_close(head("frozen", crop="centre", flip=False), head("cached"))
    assert not torch.allclose(head("frozen"), head("cached"), atol=1e-4)


def test_a_checkpoint_belongs_to_its_encoder_and_its_regulariser(start, tmp_path):
    classifier(path="finetune", encoder=start, out=tmp_path)
    with pytest.raises(InputError, match="differs in the encoder"):
        classifier(path="finetune", encoder=pretrained(seed=1).model, out=tmp_path)
    with pytest.raises(InputError, match="holds a run that differs"):
        classifier(path="finetune", encoder=start, out=tmp_path, regulariser=True)


def test_the_cached_path_resumes_where_features_round_differently(start, tmp_path, monkeypatch):
    settings = {"path": "cached", "encoder": start, "out": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        classifier(Interrupt(2), **settings)
    monkeypatch.setattr("noisyrep.training.paths.represent", lambda *a, **k: represent(*a, **k) + 1e-6)
    assert classifier(**settings).epoch == 3
    with pytest.raises(InputError, match="differs in the data"):
        classifier(data=(images(), LABELS[::-1] // 2 * 2), **settings)


def test_down_sampling_balances_the_labels_and_keeps_the_guide_in_step(monkeypatch):
    labels, seen = np.repeat([0, 1, 2], [40, 20, 10]), []
    x = np.column_stack([np.arange(70), labels]).astype(np.float32)

    class Witness(Callback):
        def before_batch(self):
            seen.append((self.learn.xb[0], self.learn.yb[0]))

    def same_rows(logits, features, kind):
        assert torch.equal(features, seen[-1][0])
        return logits.sum() * 0

    monkeypatch.setattr("noisyrep.training.regulariser.structure_loss", same_rows)
    settings = {"down_sample": True, "regulariser": StructureRegulariser(x), "callbacks": [Witness()], **CPU}
    run = train_classifier(lambda k: nn.Linear(2, k), (x, labels), epochs=1, **settings)
    [(inputs, targets)] = seen
    assert targets.bincount().tolist() == [10, 10, 10] and torch.equal(inputs[:, 1].long(), targets)
    assert "structure_loss" in run.log


def test_the_regulariser_adds_its_two_terms_to_any_loss():
    torch.manual_seed(0)
    model, regulariser, passes, checked = network(3), StructureRegulariser(), [], []
    model.body.register_forward_hook(lambda _, given, features: passes.append((given[0], features)))

    def bounded(logits, targets):
        return 1 - logits.softmax(1)[torch.arange(len(targets)), targets].mean()

    class Witness(Callback):
        def before_backward(self):
            views, features = zip(*passes[-3:], strict=True)
            weak, first, second = map(regulariser._head, features)
            own, added = bounded(self.learn.pred, *self.learn.yb), structure_loss(self.learn.pred, weak)
            assert_close(self.learn.loss_grad, own + info_nce(first, second) + added)
            assert views[0] is self.learn.xb[0] and not torch.equal(views[1], views[2])
            checked.append(regulariser._head[0][0].weight.detach().clone())

    train(model, (images(), LABELS), epochs=1, loss=bounded, callbacks=[regulariser, Witness()], device="cpu")
    assert not torch.equal(*checked)  # the head is trained
    assert not model.head._forward_pre_hooks


@pytest.mark.parametrize("kind", ["type-1", "type-2", "angle"])
def test_the_regulariser_resumes_exactly(kind, start, tmp_path):
    settings = {
        "regulariser": StructureRegulariser(kind=kind, start=0.3),
        "path": "finetune",
        "encoder": start,
    }
    with pytest.raises(KeyboardInterrupt):
        classifier(Interrupt(3), out=tmp_path, **settings)
    resumed = classifier(out=tmp_path, **settings)
    assert_equal(resumed.model, classifier(**settings).model)
    assert resumed.log["structure_loss"].notna().tolist() == [False, True, True]


def test_the_projection_head_comes_with_the_encoder(start):
    class Witness(Callback):
        def before_fit(self):
            assert_equal(self.learn.structure_regulariser._head[0], start.projector)

    assert "contrast_loss" in classifier(Witness(), path="finetune", encoder=start, regulariser=True).log


def test_any_frozen_encoder_can_guide(start):
    other = make_network("mlp", 1, width=0.02, image_size=8).body
    logs = [
        classifier(regulariser=StructureRegulariser(guide), precision="bf16").log for guide in (start, other)
    ]
    assert "contrast_loss" not in logs[0] and (logs[0]["structure_loss"] != logs[1]["structure_loss"]).all()
    assert all(each.grad is None for each in other.parameters())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"path": "fixed"}, "Unknown path"),
        ({"regulariser": "angle"}, "or a StructureRegulariser"),
        ({"encoder": nn.Identity()}, "would go unused"),
        ({"path": "frozen", "encoder": "folder"}, "must be a module"),
        ({"path": "frozen", "regulariser": True}, "which this path freezes"),
        ({"method": "dividemix", "regulariser": True}, "one network"),
        ({"down_sample": True, "n_classes": 4}, "label 3"),
        ({"data": (torch.rand(70, 3, 8, 8), LABELS), "regulariser": True}, "give it a guide"),
    ],
)
def test_what_cannot_work_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        classifier(**changes)
