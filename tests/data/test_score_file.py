import numpy as np
import pytest

from fedaudit.cli.scores import show_scores
from fedaudit.data.score_file import read_scores
from fedaudit.support.errors import InputError


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "s.csv").write_text(text)
        return read_scores(tmp_path / "s.csv")

    return read


def test_scores_keep_every_digit_and_other_columns_do_no_harm(read):
    found = read("id,Member,Score\na,in,0.99999999999999989\nb,out,1e-300\nc,1.0,1.234\n")
    assert found.scores.tolist() == [0.99999999999999989, 1e-300, 1.234]
    assert found.members.tolist() == [True, False, True]
    assert found.groups is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("score,member\n1,1\nnan,0\n", "row 3, column 'score': the score is 'nan'"),
        ("score,member\n1,1\n-inf,0\n", "row 3, column 'score'"),
        ("score,member\n1,1\n2,1\n", "only members"),
        ("score,member\n1,0\n2,no\n", "only non-members"),
        ("score,label\n1,1\n2,0\n", "no column 'member'"),
        ("score;member\n1,234;1\n2,345;0\n", "may be a decimal mark"),
    ],
)
def test_what_cannot_be_scored_is_refused(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_all_faults_come_at_once(read):
    with pytest.raises(InputError) as caught:
        read("score,member,group\n,1,a\n2,maybe,b\n3,0,\n4,1,c,d\n5,0,e\n")
    assert [fault.place.partition("s.csv, ")[2] for fault in caught.value.faults] == [
        "row 5",
        "row 2, column 'score'",
        "row 3, column 'member'",
        "row 4, column 'group'",
    ]


@pytest.mark.parametrize(("name", "message"), [("absent.csv", "no such file"), ("", "a folder")])
def test_a_path_that_is_no_file_is_refused(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        read_scores(tmp_path / name)


def test_a_column_of_people_under_another_name_is_pointed_out(read):
    rows = "".join(f"{row},{row // 10},p{row // 2}\n" for row in range(20))
    assert "rename it to 'group'" in read(f"score,member,patient\n{rows}").warnings[0]
    assert not read(f"score,member,group\n{rows}").warnings


@pytest.mark.parametrize(("sign", "end"), [(1, "top"), (-1, "bottom")])
def test_members_that_stand_out_at_either_end_are_a_leak(tmp_path, capsys, sign, end):
    scores = np.random.default_rng(0).normal(size=600).repeat(2)
    scores[1::2] -= 0.1
    scores[1:60:2] += 20
    rows = "".join(f"{sign * score},{row % 2}\n" for row, score in enumerate(scores))
    (tmp_path / "s.csv").write_text(f"score,member\n{rows}")
    show_scores(tmp_path / "s.csv", as_json=False)
    assert f"at the {end}: a leak" in " ".join(capsys.readouterr().out.split())
