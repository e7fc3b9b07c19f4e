"""Starting from another model: its spec, network and weights, and the scans that it has seen."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import keras
import numpy as np

from segloader._core.checks import counted, some, warn
from segloader.cache.store import Store
from segloader.cases.case import Case, CaseList
from segloader.cases.splits import Split, patients_of
from segloader.decoding.names import plain
from segloader.decoding.preprocess import name_of, steps_of
from segloader.errors import DataError
from segloader.spec.classes import classes_of
from segloader.spec.normalisers import CT
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.proposal import proposed_spec
from segloader.spec.stores import Reading, channel_normalisers, smoothing_of
from segloader.training.network import SIZES, unet
from segloader.workflow import model_folder, network_files, resume_check
from segloader.workflow.training_folder import TrainingFolder

Builder = Callable[[PatchSpec, int], keras.Model]
Sources = list[int | None]  # for each new class or channel, the old one that it is

_KEPT = "shape", "spacing", "orientation", "resize", "antialias", "context", "interpolation"


class InitialModel:
    """The model folder of `init`, whose network the user's function `own` builds, if it is given.

    Attributes:
        size: That of the U-Net, or None for any other network.
        build: Makes the network for a spec and a number of input channels.
        trained_on: For each network, the digests of the scans that it has seen. Empty if unknown.
    """

    def __init__(self, folder: Path, own: Builder | None) -> None:
        self.folder, (self.old, loaders) = folder, model_folder.read(folder)
        self.digest = resume_check.digest(model_folder.digest(folder / model_folder.MANIFEST))
        arguments = self.old.spec, self.old.channels * (2 * self.old.spec.context + 1)
        custom = network_files.own_objects(own(*arguments)) if own else {}
        try:
            self.networks = [load(custom) for load in loaders]
        except DataError as error:
            cause = str(error).partition(". ")[0]
            raise DataError(f"{cause}. For layers of its own, pass model= to build it.") from error
        if not isinstance(self.networks[0], keras.Model):
            raise DataError(f"{folder} was exported. Start from the model's first folder.")

        def stored_network(spec: PatchSpec, channels: int) -> keras.Model:
            return loaders[0](custom)

        stored_network.__name__ = f"that of {folder.name}"  # as the report calls it
        outline = resume_check.outline(self.networks[0])
        stock = {size: partial(unet, size=cast(Any, size)) for size in SIZES if not own}
        fitting = (s for s in stock if resume_check.outline(stock[s](*arguments)) == outline)
        self.size = next(fitting, None)
        self.build = stock[self.size] if self.size else own or stored_network
        if own and resume_check.outline(own(*arguments)) != outline:
            raise DataError(f"{folder} holds another network. To take that, leave out model=.")
        training = TrainingFolder(folder)
        try:
            is_its_own = training.open() is not None and training.has_model()
        except DataError:
            is_its_own = False
        self.trained_on = [set(scans) for scans in training.written.trained_on if is_its_own]

    def spec_for(
        self, listed: CaseList, reading: Reading, given: dict[str, Any]
    ) -> tuple[PatchSpec, list[str]]:
        """The old spec with the classes and channels of these cases, and the reasons."""
        old = self.old.spec
        try:
            replace(old, shape=given.get("shape", old.shape))
        except ValueError as error:
            cause = f"the spec of {self.folder} takes no such patches ({error})"
            raise DataError(f"{cause}. To take its own, leave out shape=.") from None
        kept = {name: getattr(old, name) for name in (*_KEPT, "deep_supervision")}
        kept |= {"suv": True} if old.suv else {}
        new, store, reasons = proposed_spec(PatchSpec, listed, reading, kept | given, 3, None)
        values = {value for one in store.summaries for value in one.label_values}
        found = set(map(classes_of(old).of, values)) - {0, old.num_classes}
        is_bare = not (new.class_names or any(one.segments for one in store.summaries))
        normalisers = list(channel_normalisers(new, store))
        is_same = found == set(range(1, old.num_classes)) and new.binary_masks == old.binary_masks
        if is_bare and is_same:
            new = replace(old, shape=new.shape, channel_names=new.channel_names, suv=new.suv)
        elif not new.regions:
            new = replace(new, labels="sparse")
        has_new_classes = None in _class_sources(old, new)
        for channel, source in enumerate(self._channel_sources(new, len(normalisers))):
            if source is None:
                continue
            one = old.normalize[source] if isinstance(old.normalize, Sequence) else old.normalize
            # A CT's range was fitted to the old classes, and would clip others or another modality.
            is_ct = isinstance(normalisers[channel], CT)
            if not isinstance(one, CT) or (is_ct and not has_new_classes):
                normalisers[channel] = one
                reasons = [r for r in reasons if not r.startswith(f"normalize, channel {channel}:")]
        each = normalisers if len(set(normalisers)) > 1 else normalisers[0]
        return replace(new, normalize=each), [f"all else: as in {self.folder.name}", *reasons]

    def _channel_sources(self, spec: PatchSpec, count: int) -> Sources:
        new, old = spec.channel_names, self.old.channel_names
        if new and old and new[0].isdigit() == old[0].isdigit():
            return _places(list(map(plain, new)), list(map(plain, old)))
        return _places(range(count), range(self.old.channels))

    def weights_for(self, spec: PatchSpec, inputs: int) -> Callable[[keras.Model, int], None]:
        """A function that gives a new network the weights of the old one with that number."""
        old, slices = self.old.spec, 2 * spec.context + 1
        channels = self._channel_sources(spec, inputs // slices)
        ins = [None if c is None else c * slices + n for c in channels for n in range(slices)]
        classes = _class_sources(old, spec)
        outs = _places([{classes[n] for n in one} for one in _outputs(spec)], _outputs(old))
        bare = replace(spec, class_names=None, binary_masks=False)
        wider = replace(bare, num_classes=spec.num_classes + 1)
        wider = replace(wider, regions=spec.regions and (*spec.regions, (1,)))
        # An axis of a weight holds the channels, or the classes, if it grows with their number.
        shapes, *grown = (
            [tuple(weight.shape) for weight in self.build(*arguments).weights]
            for arguments in ((spec, inputs), (spec, inputs + 1), (wider, inputs))
        )
        changes = [(ins, self.old.channels * slices), (outs, len(_outputs(old)))]
        places = [[np.arange(side) for side in shape] for shape in shapes]
        wanted = [list(shape) for shape in shapes]
        for (sources, count), larger in zip(changes, grown, strict=True):
            if larger == shapes and sources != list(range(count)):
                raise DataError(
                    f"the network of {self.folder} is fixed to other classes or channels. To build "
                    "it for these, pass model= with a function that follows its arguments."
                )
            for number, (shape, other) in enumerate(zip(shapes, larger, strict=True)):
                for axis in np.flatnonzero(np.not_equal(shape, other)):
                    # Voxels of a block, and then channels; any rest comes before them.
                    groups = other[axis] - shape[axis]
                    rest = shape[axis] - groups * len(sources)
                    starts = range(rest, rest + groups * count, count)
                    moved = [-1 if s is None else start + s for start in starts for s in sources]
                    places[number][axis] = np.array([*range(rest), *moved])
                    wanted[number][axis] = rest + groups * count
        if wanted != [list(weight.shape) for weight in self.networks[0].weights]:
            raise DataError(
                f"these patches need another network than that of {self.folder}. To take its own, "
                "leave out shape= and leave out spec=."
            )

        def assign(model: keras.Model, network: int) -> None:
            weights = model.get_weights()
            for new, values, axes in zip(
                weights, self.networks[network].get_weights(), places, strict=True
            ):
                known = np.ix_(*(np.flatnonzero(one >= 0) for one in axes))
                new[known] = values[np.ix_(*(one[one >= 0] for one in axes))]
            model.set_weights(weights)

        names = spec.channel_names or [f"channel {n}" for n in range(len(channels))]
        fresh = [name for name, source in zip(names, channels, strict=True) if source is None]
        fresh += [classes_of(spec).name(n) for n, source in enumerate(classes) if source is None]
        self.text = f"Start: the weights of {self.folder.name}"
        self.text += f", but afresh for {some(fresh, 10)}." if fresh else "."
        return assign

    def starts(self, split: Split, store: Store, column: str | None) -> tuple[Split, list[int]]:
        """Each fold's network, and the split without the held-out patients that those have seen.

        A fold takes the network that has seen the fewest of them, or else the one of its number.
        """
        count, folds = len(self.networks), range(len(split.folds))
        # A scan is known by its values, which smoothing and preprocessing change.
        reading = store.options.smoothing, tuple(map(name_of, steps_of(store.options.preprocess)))
        if not self.trained_on or reading != (smoothing_of(self.old.spec), self.old.preprocess):
            text = f" If {self.folder.name} was trained on any of those, the scores are too high."
            return split._replace(text=split.text + text), [fold % count for fold in folds]
        scans, patients = resume_check.scan_digests(store), patients_of(store.cases, column)[0]
        seen = [{patients[case] for case in scans if scans[case] & old} for old in self.trained_on]

        def unseen(cases: list[Case], network: int) -> list[Case]:
            return [case for case in cases if patients[case.id] not in seen[network]]

        networks, pairs, moved = [], [], 0
        for fold, (cases, held) in enumerate(split.folds):
            order = [(fold + n) % count for n in range(count)]
            networks.append(max(order, key=lambda n: len(unseen(held, n))))
            kept = unseen(held, networks[-1])
            pairs.append(([*cases, *(case for case in held if case not in kept)], kept))
            moved += len(held) - len(kept)
        if not moved or not split.held_out:
            return split, networks
        text = f"{self.folder.name} was trained on {counted(moved, 'held-out case')}"
        if all(held for _, held in pairs):
            text = f"{split.text} But {text}, which are trained on again and not scored."
            return Split(pairs, True, text), networks
        warn(f"{text}, so the scores say nothing of new scans. Give its cases, folds and seed.")
        return Split(split.folds, False, f"{split.text} But {text}, which flatters them."), networks


def _places(new: Collection[Any], old: Sequence[Any]) -> Sources:
    return [old.index(key) if key in old else None for key in new]


def _outputs(spec: PatchSpec) -> list[set[int]]:
    """The classes in each channel of a network's output."""
    return [set(one) for one in spec.regions or ((n,) for n in range(spec.num_classes))]


def _class_sources(old: PatchSpec, new: PatchSpec) -> Sources:
    """By name. Classes without names go by their colour, or their value in the label files."""
    is_named = old.class_names and new.class_names
    if not is_named and old.num_classes == new.num_classes == 2:
        return [0, 1]

    def keys(spec: PatchSpec) -> list[Any]:
        classes = classes_of(spec)
        values = enumerate(classes.file_values()[1:], 1)
        own = [plain(classes.name(n)) if is_named else classes.colour(n) or v for n, v in values]
        return [None, *own]

    return _places(keys(new), keys(old))
