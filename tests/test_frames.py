import io
import re

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pyarrow import csv
from scipy import stats

import jaxem

NAN = np.nan
TABLE = {
    "mass": [1.5, None, 2.5, 4.0],
    "kind": ["b", "a", None, "b"],
    "wild": [True, None, False, True],
    "age": [3, 4, None, 6],
    "size": ["small", "large", "small", None],
}
SIZES = ["small", "medium", "large"]
ENCODED = {
    "numeric": [[1.5, 3], [NAN, 4], [2.5, NAN], [4, 6]],
    "categorical": [[1, 0], [0, 2], [NAN, 0], [1, NAN]],
    "boolean": [[1], [NAN], [0], [1]],
}
FRAMES = {
    "pandas": pd.DataFrame(TABLE).astype({"size": pd.CategoricalDtype(SIZES)}),
    "pandas nullable": pd.DataFrame(TABLE).convert_dtypes().astype({"size": pd.CategoricalDtype(SIZES)}),
    "pandas objects": pd.DataFrame(TABLE, dtype=object).astype({"size": pd.CategoricalDtype(SIZES)}),
    "polars": pl.DataFrame(TABLE).cast({"size": pl.Enum(SIZES)}),
    "polars categorical": pl.DataFrame(TABLE).cast({"size": pl.Enum(SIZES), "kind": pl.Categorical}),
}
FRAMES["pyarrow"] = pa.Table.from_pandas(FRAMES["pandas"])
FRAMES["pyarrow batch"] = FRAMES["pyarrow"].to_batches()[0]
FRAMES["pyarrow dictionaries"] = FRAMES["pyarrow"].set_column(
    1, "kind", pa.DictionaryArray.from_arrays([1, 0, None, 1], ["a", "b"])
)
FRAMES["pandas on pyarrow"] = (
    FRAMES["pyarrow dictionaries"].to_pandas(types_mapper=pd.ArrowDtype).assign(size=FRAMES["pandas"]["size"])
)
either_library = pytest.mark.parametrize("frame_of", [pd.DataFrame, pl.DataFrame, pa.table])


def model_for(frame, *args, **options):
    return jaxem.Mixture(jaxem.family_for(frame, *args, **options), 2)


@pytest.fixture(scope="module")
def animals():
    """A frame of two groups in order, its model and the fit."""
    rng, group = np.random.default_rng(0), np.repeat([0, 1], 150)
    mass = rng.normal(6 * group)
    frame = pd.DataFrame(
        {
            "mass": mass,
            "coat": np.where(rng.random(300) < 0.2 + 0.6 * group, "plain", "spotted"),
            "length": mass + rng.normal(size=300),
            "wild": rng.random(300) < 0.9 - 0.7 * group,
            "visits": rng.poisson(1 + 4 * group),
        }
    )
    model = model_for(frame, {"visits": jaxem.Poisson()})
    return frame, model, jaxem.fit(model, frame, key=jax.random.key(0), restarts=1)


@pytest.mark.parametrize("first", FRAMES)
def test_every_kind_of_frame_reads_every_other(first):
    model = model_for(FRAMES[first])
    assert all(member.missing for member in model.family.families.values())
    for frame in FRAMES.values():
        names = list(reversed(TABLE))
        encoded = jaxem.encode(model, frame.select(names) if hasattr(frame, "select") else frame[names])
        for part, expected in ENCODED.items():
            assert_array_equal(encoded[part], expected)


def test_the_likelihood_is_scipys(animals):
    frame, _, result = animals
    parts, total = result.params.components, 0
    for z, weight in enumerate(result.params.weights):
        normal = stats.multivariate_normal(parts["numeric"].mean[z], parts["numeric"].covariance[z])
        total += (
            float(weight)
            * normal.pdf(frame[["mass", "length"]])
            * np.asarray(parts["categorical"].probs)[z, 0, (frame.coat == "spotted").astype(int)]
            * stats.bernoulli.pmf(frame.wild, float(parts["boolean"].probs[z, 0]))
            * stats.poisson.pmf(frame.visits, float(parts["visits"].rate[z, 0]))
        )
    assert_allclose(result.log_likelihood, np.log(total).sum(), rtol=1e-5)
    assert_allclose(np.sort(parts["visits"].rate[:, 0]), [1, 5], atol=0.4)


def test_columns_are_matched_by_name_and_levels_by_value(animals):
    frame, model, result = animals
    expected = jaxem.log_prob(model, result.params, frame)
    other = frame.iloc[:, ::-1].assign(extra="x", coat=pd.Categorical(frame.coat, ["spotted", "bald", "plain"]))
    assert_array_equal(jaxem.log_prob(model, result.params, other), expected)
    assert_array_equal(jaxem.log_prob(model, result.params, pl.DataFrame(other.to_dict("list"))), expected)
    assert_allclose(jax.jit(jaxem.log_prob)(model, result.params, jaxem.encode(model, other)), expected, rtol=1e-6)
    in_order = frame.assign(coat=frame.coat == "spotted").to_numpy(float)
    assert_array_equal(jaxem.log_prob(model, result.params, in_order), expected)


def test_marginal_and_conditional_by_name_multiply_to_the_joint(animals):
    frame, model, result = animals
    row, known = frame.iloc[[3]], ["coat", "length"]
    seen = jaxem.log_prob(*jaxem.marginal(model, result.params, known), row)
    rest = jaxem.log_prob(*jaxem.condition(model, result.params, row, known), row)
    assert_allclose(seen + rest, jaxem.log_prob(model, result.params, frame)[3], rtol=1e-5)
    for named in (frame.iloc[3], frame.iloc[3].to_dict(), frame.iloc[3][known].tolist()):
        assert_allclose(jaxem.log_prob(*jaxem.condition(model, result.params, named, known), row), rest, rtol=1e-6)
    with pytest.raises(ValueError, match="lacks the column 'coat'"):
        jaxem.condition(model, result.params, {"length": 2.0}, known)
    with pytest.raises(ValueError, match="no column 'width'"):
        jaxem.marginal(model, result.params, ["width"])


def test_a_list_of_frames_is_an_hmms_sequences(animals):
    frame, model, _ = animals
    encoded = jaxem.encode(jaxem.HMM(model.family, 2), [frame[:5], frame.iloc[5:8, ::-1]])
    assert_allclose(encoded.x["numeric"][1, :3], frame[["mass", "length"]][5:8], rtol=1e-6)


@either_library
def test_weights_may_be_a_series(frame_of, animals):
    frame, model, result = animals
    frame = frame_of(frame.assign(count=np.arange(300) % 3).to_dict("list"))
    stats = jaxem.statistics(model, result.params, jaxem.Data(frame, weights=frame["count"]))
    assert_allclose(
        stats.log_likelihood, jaxem.log_prob(model, result.params, frame) @ (np.arange(300.0) % 3), rtol=1e-5
    )
    assert jaxem.encode(model, jaxem.Data(frame, weights=frame["count"])).weights.sum() == 300


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: frame.drop(columns="length"), "lacks the column 'length'"),
        (lambda frame: pd.concat([frame, frame.wild], axis=1), "more than one column named 'wild'"),
        (lambda frame: frame.replace("plain", "striped"), "'coat' has the unknown level 'striped'"),
        (lambda frame: pl.DataFrame(frame.replace("plain", "striped").to_dict("list")), "unknown level 'striped'"),
        (lambda frame: frame.assign(mass="heavy"), "'mass' must hold numbers"),
        (
            lambda frame: frame.assign(length=frame.length.where(frame.index != 7)),
            "Row 7 has a null in column 'length'",
        ),
        (lambda frame: np.ones((300, 4)), "an array with the columns"),
    ],
)
def test_a_bad_frame_is_an_error_that_names_the_cause(change, message, animals):
    frame, model, result = animals
    with pytest.raises(ValueError, match=message):
        jaxem.log_prob(model, result.params, change(frame))


def test_a_column_that_float32_destroys_is_named(animals, key):
    frame, model, _ = animals
    with pytest.raises(ValueError, match=r"too coarse .*'length'"):
        jaxem.fit(model, frame.assign(length=frame.length + 1.8e9), key=key)


@either_library
@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ({}, {}, "no columns"),
        ({"a": [None, None]}, {}, "'a' holds no values"),
        ({"a": [NAN, NAN]}, {}, "'a' holds no values"),
        ({"a": np.array(["2020-01-01"], "datetime64[ms]")}, {}, "'a' holds [Dd]ate"),
        ({"a": [f"row {i}" for i in range(50)]}, {}, "'a' has 50 different values"),
        ({"a": [1.0]}, {"families": {"b": jaxem.Poisson()}}, "lacks the column 'b'"),
        ({"a": [1.0]}, {"categorical": ["b"]}, "lacks the column 'b'"),
        ({"a": [1.0]}, {"families": {"a": "poisson"}}, "'a' needs a family"),
        ({"a": ["x"]}, {"families": {"a": jaxem.Gaussian()}}, "'a' holds categories"),
        ({"a": ["x"]}, {"numeric": jaxem.Gaussian()}, "no numeric column"),
        ({"a": [2.0], "numeric": [2]}, {"families": {"numeric": jaxem.Poisson()}}, "is taken"),
        ({"a": [2], "b": [2]}, {"families": {"a": jaxem.Poisson(), ("a", "b"): jaxem.Poisson()}}, "two families"),
    ],
)
def test_family_for_explains_what_it_cannot_model(frame_of, table, options, message):
    with pytest.raises(ValueError, match=message):
        jaxem.family_for(frame_of(table), **options)


@either_library
def test_numbers_as_booleans_and_as_categories(frame_of):
    frame = frame_of({"flag": [0, 1, 1], "share": [0.0, 0.5, 1.0], "answer": [5, 1, 10]})
    model = model_for(frame, categorical="answer")
    expected = [("flag", "boolean", None), ("share", "numeric", None), ("answer", "categorical", (1, 5, 10))]
    assert list(model.family.columns) == expected
    later = frame_of({"flag": [True, None], "share": [None, None], "answer": [10.0, NAN]})
    assert_array_equal(jaxem.encode(model, later)["categorical"], [[2], [NAN]])


def test_names_and_levels_that_are_not_text():
    frame = pd.DataFrame({0: [1.0, 2.0, 9.0], 1: pd.cut([1, 2, 9], [0, 5, 10])})
    model = model_for(frame)
    assert model.family.columns[1] == ("1", "categorical", ("(0, 5]", "(5, 10]"))
    assert_array_equal(jaxem.encode(model, frame[[1, 0]])["categorical"], [[0], [0], [1]])


@either_library
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_numbers_decide_the_float_type(frame_of, dtype, x64):
    frame = frame_of({"a": np.array([1.5, 2], dtype), "b": ["x", "y"], "c": [True, False]})
    assert {part.dtype for part in jaxem.encode(model_for(frame), frame).values()} == {np.dtype(dtype)}


def read_each_way(cells):
    """A column "a" as each library's CSV reader gives it, and as pandas' objects and categories."""
    text = "a,b\n" + "".join(f'"{cell}",1\n' for cell in cells)
    plain = pd.read_csv(io.StringIO(text), keep_default_na=False)
    as_text = csv.ConvertOptions(column_types={"a": pa.string()})
    arrow = csv.read_csv(io.BytesIO(text.encode()), convert_options=as_text)
    return [plain, plain.astype(object), pl.read_csv(text.encode(), infer_schema=False)[:, :1], arrow]


MASSES = [f"{10 + i % 30 / 10:.1f}" for i in range(90)]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        *(
            ([*MASSES, mark], f"numbers as text, such as '{re.escape(mark)}' in row 90")
            for mark in ("?", "NA", "<0.1", "n.d.")
        ),
        (["<0.1"] * 200 + MASSES, "'<0.1' in row 0"),
        (["1", "2", "3", "4", "5", "?"] * 9, r"'\?' in row 5.*na_values="),
        (["0", "1", "1", "0", "1", "?", "-"], "numbers as text"),
        (["1,5", "2,25"] * 9, "'1,5' in row 0.*decimal="),
        (["950", "1,200", "12,000.5"] * 9, "'1,200' in row 1.*thousands="),
        (["950", "1\u202f200"] * 9, "numbers as text"),
        (["12%", "$5"] * 9, "numbers as text"),
        ([f"{mass} kg" for mass in MASSES], "'10.0 kg'"),
        *(
            ([form.format(day) for day in (10, 11, 12)] * 9, "dates or times as text")
            for form in ("2024-03-{}", "{}/03/2024", "{}.3.24", "March {}, 2024", "{}-Mar-24", "2024-{}", "{}:30")
        ),
        (["plain", "spotted", "Plain "], "only by case or form: 'plain' in row 0 and 'Plain ' in row 2"),
        (["plain", "spotted", "plain."], "only by case or form"),
    ],
)
def test_text_that_may_not_be_categories_is_refused_unless_named(cells, message):
    for frame in read_each_way(cells):
        with pytest.raises(ValueError, match=f"Column 'a' .*{message}"):
            jaxem.family_for(frame)
        assert len(jaxem.family_for(frame, categorical="a").columns[0].levels) == len(set(cells))


def test_a_marked_cell_is_found_among_objects_and_many_categories():
    for column in pd.Series([*map(float, MASSES), "?"]), pd.Categorical([*MASSES, "?"]):
        with pytest.raises(ValueError, match=r"'mass' holds numbers as text, such as '\?' in row 90"):
            jaxem.family_for(pd.DataFrame({"mass": column}))


@pytest.mark.parametrize(
    "levels",
    [
        ("1", "2", "3"),
        ("18-24", "25-34", "65+"),
        ("18-65", "<18", ">65"),
        ("<=50K", ">50K"),
        ("1st", "2nd", "3rd"),
        ("April", "March", "May"),
        ("?", "n", "y"),
        ("A", "A+", "A-"),
    ],
)
def test_categories_that_hold_digits_or_marks_stay_categories(levels):
    assert jaxem.family_for(pd.DataFrame({"a": levels})).columns[0].levels == levels


def test_spacing_and_the_encoding_of_accents_make_no_level():
    for frame in read_each_way(["café noir", " café  noir", "cafe\u0301\u00a0noir", "tea ", " "]):
        model = model_for(frame)
        assert model.family.columns[0].levels == ("café noir", "tea")
        assert_array_equal(jaxem.encode(model, frame)["categorical"][:, 0], [0, 0, 0, 1, NAN])


def test_unused_levels_are_known_but_are_not_parameters(animals):
    frame, model, result = animals
    declared = frame.assign(coat=pd.Categorical(frame.coat, ["bald", "plain", "spotted", "striped"]))
    wider = model_for(declared, {"visits": jaxem.Poisson()})
    params = jaxem.fit(wider, declared, key=jax.random.key(0), restarts=1).params
    assert jaxem.num_params(wider, params) == jaxem.num_params(model, result.params) == 1 + 2 * (5 + 1 + 1 + 1)
    assert_allclose(jaxem.bic(wider, params, declared), jaxem.bic(model, result.params, frame), atol=0.05)
    assert np.isfinite(jaxem.log_prob(wider, params, frame.assign(coat="bald"))).all()


@either_library
def test_a_product_takes_its_members_columns_by_name(frame_of):
    model = jaxem.Mixture(jaxem.Product({"a": jaxem.Poisson(), "b": jaxem.Poisson()}), 1)
    params = model.params(weights=[1.0], components={"a": {"rate": [[1.0]]}, "b": {"rate": [[5.0]]}})
    expected = stats.poisson.logpmf([0, 2], 1) + stats.poisson.logpmf([7, 4], 5)
    assert_allclose(jaxem.log_prob(model, params, frame_of({"b": [7, 4], "a": [0, 2]})), expected, rtol=1e-6)


@either_library
@pytest.mark.parametrize(
    ("column", "message"),
    [(["1.5", "?"], r"has '\?' in row 1"), (np.array(["2020-01-01"] * 2, "datetime64[ms]"), "type Datetime")],
)
def test_a_bare_family_names_the_column_that_is_not_numbers(frame_of, column, message):
    with pytest.raises(ValueError, match=f"Column 'b' must hold numbers.*{message}"):
        jaxem.encode(jaxem.Mixture(jaxem.Gaussian(), 1), frame_of({"a": [1.0, 2.0], "b": column}))
