"""Both losses and the bank, against their formulas written out slowly in float64."""

import pytest
import torch
from torch.testing import assert_close

from leafnet import LeafnetError, PELLoss, PrototypeBank, TaxonomicLoss, Taxonomy
from leafnet.nn.losses.criterion import call_criterion

RANKS = ["order", "family", "genus", "species"]


def tree(classes):
    return Taxonomy(RANKS, [(f"o{c % 2}", f"f{c % 4}", f"g{c % 8}", f"s{c}") for c in range(classes)])


def problem(classes=12, dtype=torch.float64):
    torch.manual_seed(0)
    bank = PrototypeBank(classes, 5).to(dtype)
    bank.initialise([(torch.randn(classes, 5), torch.arange(classes))])
    logits = (3 * torch.randn(6, classes, dtype=dtype)).requires_grad_()
    return logits, torch.tensor([0, 3, 3, 7, 11, 5]), torch.randn(6, 5, dtype=dtype, requires_grad=True), bank


def softmax(values):
    return [value.exp() / sum(other.exp() for other in values) for value in values]


def slow_pel(logits, labels, features, bank, beta=6.0, t1=1.0, t2=1.0, form="released"):
    total = 0
    for row, label, feature in zip(logits, labels, features.detach(), strict=True):
        w = softmax([(prototype * feature).sum() / feature.square().sum().sqrt() / t2 for prototype in bank.prototypes])
        target = [beta * int(c == label) + w[c] for c in range(len(row))]
        if form == "released":
            target = softmax([value / t1 for value in target])
        total += sum(t * (t / p).log() for t, p in zip(target, softmax(list(row / t1)), strict=True))
    return total / len(labels) * (t1**2 if form == "released" else 1)


def slow_taxonomic(logits, labels, taxonomy, weights):
    total = 0
    for row, label in zip(logits, labels, strict=True):
        for rank, weight in weights.items():
            taxa = [lineage[RANKS.index(rank)] for lineage in taxonomy.lineages]
            total -= (
                weight * sum(p for p, taxon in zip(softmax(list(row)), taxa, strict=True) if taxon == taxa[label]).log()
            )
    return total / len(labels)


def assert_same_value_and_gradient(found, expected, logits):
    assert_close(found, expected, rtol=1e-10, atol=1e-10)
    assert_close(*(torch.autograd.grad(loss, logits)[0] for loss in (found, expected)), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("form", ["released", "printed"])
@pytest.mark.parametrize("options", [{}, {"beta": 8.0, "t1": 2.0, "t2": 0.1}])
def test_pel_matches_its_formula(form, options):
    inputs = problem()
    assert_same_value_and_gradient(
        PELLoss(form=form, **options)(*inputs), slow_pel(*inputs, form=form, **options), inputs[0]
    )


def test_pel_sends_no_gradient_through_the_similarity_and_leaves_the_bank_alone():
    logits, labels, features, bank = problem()
    before = bank.prototypes.clone()
    PELLoss()(logits, labels, features, bank).backward()
    assert features.grad is None
    assert torch.equal(bank.prototypes, before)


@pytest.mark.parametrize(
    ("ranks", "weights"),
    [
        (None, None),
        (["family", "genus", "species"], None),
        (["family", "species"], None),
        (["genus", "species"], {"genus": 0.3, "species": 2.0}),
        (["species"], None),
        (["family"], None),
    ],
)
def test_taxonomic_loss_matches_its_formula(ranks, weights):
    logits, labels, _, _ = problem()
    expected = slow_taxonomic(logits, labels, tree(12), weights or dict.fromkeys(ranks or RANKS, 1))
    assert_same_value_and_gradient(TaxonomicLoss(tree(12), ranks, weights)(logits, labels), expected, logits)


def test_pel_can_stand_in_for_the_finest_rank():
    logits, labels, features, bank = problem()
    loss = TaxonomicLoss(tree(12), ["genus", "species"], base=PELLoss())
    expected = slow_pel(logits, labels, features, bank) + slow_taxonomic(logits, labels, tree(12), {"genus": 1})
    found = call_criterion(loss, logits, labels, features=features, bank=bank, taxonomy=tree(12))
    assert_same_value_and_gradient(found, expected, logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("loss", [PELLoss(), PELLoss(t2=0.001, form="printed"), TaxonomicLoss(tree(10_000))])
def test_extreme_logits_at_ten_thousand_classes_stay_finite(loss, dtype):
    logits, labels, features, bank = problem(10_000, torch.float32)
    logits = (1e4 * logits.detach()).scatter(1, labels[:, None], -1e5).to(dtype).requires_grad_()
    value = call_criterion(loss, logits, labels, features=features, bank=bank)
    value.backward()
    assert value.isfinite() and value > 1e4 and logits.grad.isfinite().all()


def test_an_update_moves_only_the_classes_in_the_batch():
    _, labels, features, bank = problem()
    expected = bank.prototypes.clone()
    for label in labels.unique():
        mean = torch.stack([f / f.norm() for f in features.detach()[labels == label]]).mean(dim=0)
        moved = 0.9 * expected[label] + 0.1 * mean
        expected[label] = moved / moved.norm()
    bank.update(features, labels)
    assert_close(bank.prototypes, expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: TaxonomicLoss(Taxonomy.flat("ab")), "needs ranks above"),
        (lambda: TaxonomicLoss(tree(8), ["tribe"]), "no rank 'tribe'"),
        (lambda: TaxonomicLoss(tree(8), weights={"famly": 1}), "famly"),
        (lambda: PELLoss(t2=0), "t2 > 0"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(LeafnetError, match=message):
        make()
