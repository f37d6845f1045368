"""Genotype files as other programs and people write them."""

import gzip
import re
import shlex

import numpy as np
import pytest

from jti.apps.structure import Genotypes, Layout, read_genotypes
from jti.apps.structure.files.parameters import read_parameters
from jti.cli import main

SIZES, SNPS, GAP = range(120, 136, 2), (1, 2), -1


def genes(values, loci=8, ploidy=2, selfing=0.0, gaps=0.05):
    rng = np.random.default_rng(0)
    alleles = rng.choice(values, (30, loci, ploidy))
    alleles = np.where(rng.random((30, loci, 1)) < selfing, alleles[..., :1], alleles)
    alleles[rng.random((30, loci)) < gaps] = GAP
    return alleles


def body(alleles, code=-9, by_copy=False, mark="\t", lead=lambda i: [f"s{i}", 1 + i // 15]):
    cells = np.where(alleles == GAP, str(code), alleles.astype(str))
    return "".join(
        mark.join(map(str, [*lead(index), *part])) + "\n"
        for index, one in enumerate(cells)
        for part in (one.T if by_copy else [one.ravel()])
    )


def names(pattern, loci=8, mark="\t"):
    return mark.join(pattern.format(locus) for locus in range(loci)) + "\n"


@pytest.fixture
def read(tmp_path):
    def from_text(text, encoding="utf-8", name="data.txt", **layout):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_genotypes(tmp_path / name, Layout(**layout))

    return from_text


def assert_holds(genotypes, alleles):
    assert genotypes.alleles.shape == alleles.shape
    np.testing.assert_array_equal(genotypes.counts, Genotypes(alleles).counts)


@pytest.mark.parametrize("code", [0, -1, -8, 9, 99, 888])
@pytest.mark.parametrize("values", [SIZES, SNPS, range(1, 9)], ids=["sizes", "snps", "numbered"])
@pytest.mark.parametrize(
    "kind", [{}, {"ploidy": 1}, {"ploidy": 4}, {"selfing": 1}, {"gaps": 0}], ids=str
)
def test_a_missing_code_is_never_silently_an_allele(code, values, kind, read):
    alleles = genes(values, **kind)
    alleles[3, 4, -1] = GAP  # half a call
    text, layout = body(alleles, code), {"extra_columns": 1, "ploidy": alleles.shape[2]}
    with pytest.raises(ValueError, match=f"--missing {code}"):
        read(text, **layout)
    assert_holds(read(text, missing=code, **layout), alleles)


@pytest.mark.parametrize("values", [(0, 1), range(5), range(6, 13), range(95, 107, 2)], ids=str)
@pytest.mark.parametrize("gaps", [0, 0.05])
def test_customary_codes_that_are_plainly_alleles_stay_alleles(values, gaps, read):
    alleles = genes(values, gaps=gaps)
    assert_holds(read(body(alleles, by_copy=True)), alleles)


def test_following_the_advice_finds_every_code(read):
    alleles = genes(SIZES)
    text, missing = body(alleles, by_copy=True).replace("-9", "-1", 6).replace("-9", "0"), None
    for _ in range(2):
        with pytest.raises(ValueError, match="--missing") as caught:
            read(text, missing=missing)
        missing = re.search(r"--missing[ =](\S+), or", str(caught.value))[1]
    assert_holds(read(text, missing=missing), alleles)


def test_a_flag_of_zero_is_no_locus_when_zero_means_missing(read):
    alleles = genes(SIZES)
    text = body(alleles, 0, by_copy=True, lead=lambda i: [f"s{i}", 1 + i // 15, i % 2])
    assert_holds(read(text, missing=0), alleles)


def test_a_constant_flag_after_a_named_population_is_no_missing_code(read):
    alleles = genes(SIZES)
    genotypes = read(body(alleles, by_copy=True, lead=lambda i: [f"s{i}", "north", 1]))
    assert_holds(Genotypes(genotypes.alleles[:, -8:]), alleles)


SATS, BIALLELIC = genes(SIZES), genes(SNPS)
SHEET = "Sample\tPop\t" + names("L{}\t") + body(SATS, "")
GENALEX = "8\t30\t2\t15\t15\nCats\t\t\t1\t2\nSample\tPop\t" + names("L{}\t") + body(SATS, 0)
TOTALS = "\t".join(map(str, np.maximum(SATS, 0).sum(0).ravel()))
FORMS = {
    "stacks": (
        "# Stacks v2.6; Structure v2.3\n\t\t" + names("{}_7") + body(BIALLELIC, 0, by_copy=True),
        BIALLELIC,
    ),
    "plink": (
        names("rs{}", mark=" ") + "-1" + " 50" * 7 + "\n" + body(BIALLELIC, 0, mark=" "),
        BIALLELIC,
    ),
    "raw": (
        "FID IID PAT MAT SEX PHENOTYPE "
        + names("rs{}_A", mark=" ")
        + body(
            np.where(BIALLELIC[..., :1] == GAP, GAP, (BIALLELIC == 2).sum(2, keepdims=True)),
            "NA",
            mark=" ",
            lead=lambda i: [1 + i // 15, f"s{i}", 0, 0, 0, -9],
        ),
        BIALLELIC,
    ),
    "genalex": (GENALEX, SATS),
    "genalex with coordinates": (re.sub(r"(?m)^(s\d.*)$", r"\1\t\t4.5\t52", GENALEX), SATS),
    "genalex csv": (GENALEX.replace("\t", ","), SATS),
    "empty cells": (SHEET, SATS),
    "titles": ("Cats of Nancy\n\nDetails\tValues" + "\t" * 16 + "\n" + SHEET, SATS),
    "named totals": (SHEET + "Total\t\t" + TOTALS, SATS),
    "unnamed totals": (SHEET + "all\t45\t" + TOTALS, SATS),
    "suffixes": ("ID;Pop;" + names("L{0}a;L{0}b", mark=";") + body(BIALLELIC, mark=";"), BIALLELIC),
    "aligning tabs": (body(SATS, by_copy=True).replace("\t", "\t\t"), SATS),
    "a space, then tabs": (re.sub(r"(?m)^(s\d+)\t", r"\1 ", body(SATS, by_copy=True)), SATS),
}


@pytest.mark.parametrize("name", FORMS)
def test_other_programs_files_need_no_flags(name, read):
    text, alleles = FORMS[name]
    genotypes = read(text)
    assert_holds(genotypes, alleles)
    assert (genotypes.labels[-1], genotypes.populations[-1]) == ("s29", "2")
    assert ("totals" in repr(genotypes)) == ("totals" in name)


@pytest.mark.parametrize(
    ("encoding", "label"), [("cp1252", "Río Claro"), ("utf-16", "Река"), ("utf-8", "a−b ℃")]
)
def test_labels_keep_their_letters_and_spaces(encoding, label, read):
    genotypes = read(body(SATS, by_copy=True, lead=lambda i: [f"{label} {i}"]), encoding)
    assert_holds(genotypes, SATS)
    assert genotypes.labels[1] == f"{label} 1"


@pytest.mark.parametrize(
    ("text", "layout", "cause"),
    [
        (GENALEX.rpartition("s29")[0], {}, "30 samples, but there are 29"),
        (GENALEX.replace("8", "7", 1), {}, "7 loci"),
        (GENALEX, {"ploidy": 4}, "ploidy 2, not 4"),
        (FORMS["raw"][0].replace(" NA", " 0.5"), {}, "hard calls"),
        ("Cats from near Nancy\n" + body(SATS, mark=" "), {"header_rows": 1}, "--ploidy"),
        (body(SATS, by_copy=True).replace("s0\t1", "s0\tNA"), {}, "--extra-columns"),
        (names("rs{}") + body(genes(range(3), ploidy=1)), {}, "count a diploid's alleles"),
        (names("L{}") + body(genes([120122, 122124], ploidy=1)), {}, "two alleles in one field"),
        ("PK\3\4\0\0", {}, "not text"),
    ],
    ids=range(9),
)
def test_what_cannot_be_read_is_refused_by_its_cause(text, layout, cause, read):
    with pytest.raises(ValueError, match=cause):
        read(text, **layout)


def test_counting_genalexs_header_rows_changes_nothing(read):
    assert_holds(read(GENALEX, header_rows=3), SATS)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_vcf_filters_absent_genotypes_and_leading_phase_marks(compress, tmp_path):
    pytest.importorskip("cyvcf2")
    header = "##fileformat=VCFv4.4\n##contig=<ID=1>\n" + "".join(
        f'##FORMAT=<ID={name},Number=1,Type=String,Description="">\n' for name in ("GT", "DP")
    )
    records = (
        "#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT a b\n1 1 . A C . low . GT 0/1 1/1\n"
        "1 2 . A C . PASS . DP 3 4\n1 3 . A C . PASS . GT |0|1 /1\n1 4 . A C . . . GT 1/1 /./.\n"
    )
    (tmp_path / "a.vcf.gz").write_bytes(compress((header + records.replace(" ", "\t")).encode()))
    genotypes = read_genotypes(tmp_path / "a.vcf.gz")
    assert genotypes.alleles.tolist() == [[[0, 1], [1, 1]], [[1, -2], [-1, -1]]]
    assert re.search(r"FILTER: 1\.\s.*no GT: 1\.", repr(genotypes))


@pytest.mark.parametrize(
    ("chromosome", "males", "copies"),
    [("X", [0, 2], 1), ("chrX", [0, 2], 1), ("23", [0, 2], 1), ("23", [1, 1], 2), ("2", [0, 2], 2)],
)
def test_a_males_x_counts_once_but_an_autosome_23_twice(chromosome, males, copies, tmp_path):
    bed_reader = pytest.importorskip("bed_reader")
    dosages = np.tile([[males[0]], [males[1]], [1], [2]], (5, 3))
    columns = {"sex": [1, 1, 2, 2] * 5, "chromosome": ["1", chromosome, chromosome]}
    bed_reader.to_bed(tmp_path / "a.bed", dosages.astype(float), properties=columns)
    found = (read_genotypes(tmp_path / "a.bed").alleles >= 0).sum(2)
    assert found[:4].tolist() == [[2, copies, copies]] * 2 + [[2, 2, 2]] * 2


def defines(path, settings):
    words = iter(shlex.split(settings))
    path.write_text("".join(f"#define {name} {next(words)} // a note\n" for name in words))
    return path


@pytest.mark.parametrize(
    ("extra", "model", "alpha"),
    [
        ("NOADMIX 1 FREQSCORR 0", "no-admixture", None),
        ("NOADMIX 0 INFERALPHA 0 ALPHA 0.3", "admixture", "0.3"),
        ("NOADMIX 0 INFERALPHA 1 ALPHA 0.3 ALPHAMAX 10.0", "admixture", "free"),
    ],
)
def test_extraparams_sets_the_model(extra, model, alpha, tmp_path):
    defines(tmp_path / "extraparams", extra)
    settings = read_parameters(defines(tmp_path / "mainparams", "POPDATA 1"))
    assert (settings["model"], settings.get("alpha"), settings["extra_columns"]) == (
        model,
        alpha,
        1,
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *((f"{name} 1", f"set {name} to 0") for name in ("FREQSCORR", "LOCPRIOR", "POPALPHAS")),
        ("USEPOPINFO 1", "set USEPOPINFO to 0"),
        ("INFERALPHA 1 ALPHAMAX 20", "set ALPHAMAX to 10"),
        ("NUMINDS 31", "NUMINDS is 31, but the data hold 30"),
        ("NUMLOCI 9", "NUMLOCI is 9, but the data hold 8"),
    ],
)
def test_a_setting_that_is_not_honoured_stops_the_command(settings, message, tmp_path, capsys):
    (data := tmp_path / "data.str").write_text(body(SATS, by_copy=True))
    defines(tmp_path / "extraparams", settings)
    flags = ["--params", defines(tmp_path / "mainparams", "POPDATA 1"), "--out", tmp_path / "out"]
    assert main(["structure", *map(str, [data, *flags])]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
