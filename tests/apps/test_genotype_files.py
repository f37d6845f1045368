import gzip

import numpy as np
import pytest

from jti.apps.structure import Genotypes, Layout, exact_log_evidence, read_genotypes
from jti.apps.structure.files.parameters import read_parameters


@pytest.mark.parametrize(
    ("name", "shape", "missing", "evidence"),
    [
        ("nancycats.str", (237, 9, 2), 100, -7893.4484),
        ("microbov.str", (704, 30, 2), 980, -71202.9754),
        ("structure_testdata1.str", (200, 5, 2), 0, -4432.6628),
        ("1000g_small.structure", (100, 80, 2), 0, -8056.1943),
        ("reduced_dataset.structure", (34, 29, 2), 296, -878.3355),
    ],
)
def test_real_files_need_no_flags(name, shape, missing, evidence, public):
    genotypes = read_genotypes(public(f"genotypes/{name}"))
    assert (genotypes.alleles.shape, (genotypes.alleles < 0).sum()) == (shape, missing)
    assert exact_log_evidence(genotypes, 1) == pytest.approx(evidence, abs=1e-4)


def test_vcf_and_bed_hold_the_same_counts(public):
    pytest.importorskip("cyvcf2"), pytest.importorskip("bed_reader")
    vcf, bed = (
        read_genotypes(public(f"genotypes/1000g_chr22.{ending}")) for ending in ("vcf.gz", "bed")
    )
    assert vcf.alleles.shape == (501, 1000, 2)
    np.testing.assert_array_equal(vcf.counts, bed.counts)


def test_vcf_with_missing_multiallelic_and_haploid_calls(tmp_path):
    pytest.importorskip("cyvcf2")
    text = (
        "##fileformat=VCFv4.2\n"
        '##contig=<ID=1>\n##FORMAT=<ID=GT,Number=1,Type=String,Description="">\n'
        + "#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT a b\n"
        "1 1 . A C,G . . . GT 0/2 ./.\n1 2 . A C . . . GT 1 0|1\n".replace(" ", "\t")
    )
    (tmp_path / "calls.vcf.gz").write_bytes(gzip.compress(text.encode()))
    assert read_genotypes(tmp_path / "calls.vcf.gz").alleles.tolist() == [
        [[0, 2], [1, -2]],
        [[-1, -1], [0, 1]],
    ]


def random_alleles(seed=0, individuals=30, ploidy=2):
    rng = np.random.default_rng(seed)
    alleles = rng.integers(0, 4, (individuals, 6, ploidy)) + 100 + 10 * np.arange(6)[:, None]
    alleles[rng.random(alleles.shape[:2]) < 0.05] = -9
    return alleles


def as_text(alleles, by_copy=True, header=False, population=True, separator="\t"):
    rows = [[f"L{locus}" for locus in range(alleles.shape[1])]] if header else []
    for index, copies in enumerate(alleles):
        lead = [f"Zoë{index}", *[1 + 3 * index // len(alleles)] * population]
        rows += [[*lead, *row] for row in (copies.T if by_copy else [copies.ravel()])]
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def read(tmp_path, text, **layout):
    (tmp_path / "data.str").write_bytes(text.encode())
    return read_genotypes(tmp_path / "data.str", Layout(**layout))


def assert_holds(genotypes, alleles):
    np.testing.assert_array_equal(genotypes.counts, Genotypes(np.maximum(alleles, -1)).counts)


@pytest.mark.parametrize("by_copy", [True, False])
@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("population", [True, False])
@pytest.mark.parametrize("separator", ["\t", "  ", ",", "; "])
def test_every_layout_gives_the_same_genotypes(by_copy, header, population, separator, tmp_path):
    for seed in range(3):
        alleles = random_alleles(seed)
        text = as_text(alleles, by_copy, header, population, separator)
        for saved in (text, "\ufeff" + text.replace("\n", "\r\n\r\n")):
            genotypes = read(tmp_path, saved)
            assert_holds(genotypes, alleles)
            assert genotypes.labels[0] == "Zoë0"
            assert len(set(genotypes.populations)) == (3 if population else 1)


@pytest.mark.parametrize("by_copy", [True, False])
def test_tetraploids(by_copy, tmp_path):
    alleles = random_alleles(ploidy=4)
    assert_holds(read(tmp_path, as_text(alleles, by_copy, header=True)), alleles)


def test_a_ploidy_column(tmp_path):
    genotypes = read(tmp_path, "Ind Pop Ploidy A B\na 1 2 1 2\na 1 2 2 2\nb 2 1 1 1\n")
    assert genotypes.alleles.tolist() == [[[0, 1], [1, 1]], [[0, -2], [0, -2]]]


@pytest.mark.parametrize(
    ("text", "message", "layout"),
    [
        ("a 1 1 2\na 1 2 2\nb 2 1 1\nb 2 1 2\n", "--extra-columns", {"extra_columns": 1}),
        (
            as_text(random_alleles(ploidy=1), population=False),
            "--ploidy",
            {"ploidy": 1, "extra_columns": 0},
        ),
        (as_text(random_alleles()).replace("-9", "0"), "--missing 0", {"missing": 0}),
        (as_text(random_alleles()).replace("-9", "-999"), "--missing -999", {"missing": -999}),
        (as_text(random_alleles()).replace("-9", "x"), "Line .* 'x'.*--missing", {"missing": "x"}),
    ],
    ids=["population", "haploid", "zero", "-999", "letter"],
)
def test_an_ambiguity_names_the_flag_that_settles_it(text, message, layout, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)
    assert read(tmp_path, text, **layout).alleles.shape[1] in (2, 6)


@pytest.mark.parametrize("line", [1, 7, 60])
def test_a_ragged_row_gives_its_line(line, tmp_path):
    lines = as_text(random_alleles()).splitlines()
    lines[line - 1] = lines[line - 1].rpartition("\t")[0]
    with pytest.raises(ValueError, match=f"Line {line} has 7 fields"):
        read(tmp_path, "\n".join(lines))


def test_a_lost_row_is_refused(tmp_path):
    with pytest.raises(ValueError, match="'Zoë0'"):
        read(tmp_path, as_text(random_alleles()).partition("\n")[2])


def test_parameter_files(tmp_path):
    path = tmp_path / "parameters"
    path.write_text(
        "Data file format\n#define MAXPOPS 3 // K\n#define POPDATA 1\n#define POPFLAG 1\n"
        "#define MISSING -999\n#define ONEROWPERIND 1\n"
    )
    assert (
        read_parameters(path).items()
        >= {"k": "1-3", "extra_columns": 2, "missing": "-999", "rows": "individual"}.items()
    )
    path.write_text(
        "#### Data\nheaderRow_on\tt\npopCol_on\ttrue\nKmax\t4\nadmix_on\t1\nfixAlpha_on\tf\n"
    )
    assert (
        read_parameters(path).items()
        >= {
            "k": "1-4",
            "extra_columns": 1,
            "header_rows": 1,
            "model": "admixture",
            "alpha": "free",
        }.items()
    )
    path.write_text("#define RECESSIVEALLELES 1\n")
    with pytest.raises(ValueError, match="RECESSIVEALLELES"):
        read_parameters(path)
