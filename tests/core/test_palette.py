from segloader._core.palette import class_colour, completed


def test_a_class_keeps_its_colour_unless_another_has_taken_it():
    own = (1, 2, 3)
    assert completed([None, own, None]) == [class_colour(1), own, class_colour(3)]
    assert completed([None, class_colour(1)]) == [class_colour(3), class_colour(1)]


def test_no_two_classes_share_a_colour():
    assert len(set(completed([None] * 2000))) == 2000
