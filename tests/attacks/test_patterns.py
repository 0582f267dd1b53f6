import pytest

from flowsiege import InputError
from flowsiege.attacks.patterns import create_pattern


def test_patterns_follow_their_options():
    assert create_pattern("stripes:size=8")[0, 4].tolist() == [1, 1, 0, 0, 1, 1, 0, 0]
    assert create_pattern("stripes:size=8,angle=90").equal(create_pattern("stripes:size=8").mT)
    assert create_pattern("checkerboard:size=4,width=1")[0, :2].tolist() == [[1, 0, 1, 0], [0, 1, 0, 1]]
    assert create_pattern("stripes:first=red,second=#0000ff")[:3, 50, 1:3].T.tolist() == [
        [1, 0, 0],
        [0, 0, 1],
    ]
    with pytest.raises(InputError, match="Bad first 'rouge'"):
        create_pattern("stripes:first=rouge")
