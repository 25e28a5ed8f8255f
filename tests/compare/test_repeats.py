from fp8convert.compare.pairs import Difference
from fp8convert.compare.repeats import folded


def texts(*rows):
    remarks = (
        Difference(kind="shape", tensor=name, text=f"{name} {rest}", claim=claim)
        for name, rest, claim in rows
    )
    return [fold.text for fold in folded(remarks, lambda remark: remark.kind)]


def only_in(name, side="A"):
    return name, f"is only in {side}.", f"only in {side}"


def test_a_few_tensors_are_each_named():
    assert len(texts(*(only_in(f"layers.{n}.up") for n in range(3)))) == 3


def test_many_are_counted_and_an_odd_one_among_them_is_named():
    many = [only_in(f"layers.{n}.up") for n in range(1200)]
    assert texts(*many, only_in("head"), only_in("norm", "B")) == [
        "1,201 tensors are only in A, such as layers.0.up and head.",
        "norm is only in B.",
    ]


def test_other_figures_fold_but_other_dtypes_do_not():
    places = [
        (f"layers.{n}.up", f"has a NaN code at [{n}, 0].", "has a NaN code") for n in range(5)
    ]
    dtypes = [
        (f"layers.{n}.up", f"is F{bits} in A.", f"F{bits} in A")
        for bits in (16, 32)
        for n in range(4)
    ]
    assert texts(*places, *dtypes) == [
        "layers.0.up has a NaN code at [0, 0]. Likewise for 4 more tensors.",
        "4 tensors are F16 in A, such as layers.0.up.",
        "4 tensors are F32 in A, such as layers.0.up.",
    ]


def test_remarks_without_a_claim_are_not_called_alike():
    faults = [(f"layers.{n}.up", f"has fault {'abcde'[n]}.", "") for n in range(5)]
    assert texts(*faults) == ["layers.0.up has fault a. The same check finds 4 more."]
