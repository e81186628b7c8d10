"""What a run reads from: the checkpoint that a ref names, and the bases below it."""

from __future__ import annotations

import json
import re
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Union

from .._engine import _library as c
from .._engine._handles import Checkpoint, Stored, take_list
from .._engine._library import create, lib, text, whole_number
from .._errors import Error, InvalidError, MismatchError, NotFoundError
from .._formats._weights import opened_weights
from .._state import _checks
from .._state._checks import Base, BaseLike
from ._session import Session

Reference = Union[int, str, Checkpoint]
_NEVER_A_RUN = re.compile(r"latest|best|best:.*|\d+|.*@.*")


def ref_text(ref: Reference) -> bytes:
    """As the engine's run-level calls take it."""
    if isinstance(ref, Checkpoint):
        ref = ref.address
    elif not isinstance(ref, str):
        ref = str(whole_number(ref, "a step"))
    return text(ref, "the checkpoint's address")


class Sources:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._bases: dict[str, Base] = {}

    def find(self, ref: Reference) -> bytes:
        """For reading. A word that names nothing in this run may be another run, for its latest."""
        own = ref_text(ref)
        if not isinstance(ref, str) or _NEVER_A_RUN.fullmatch(ref):
            return own
        for each in (own, ref_text(f"{ref}@latest")):
            with suppress(NotFoundError, InvalidError):
                take_list(create(lib.ckpt_run_resolve, self._session.run, each, 0))
                return each
        return own

    def find_other(self, ref: Reference) -> bytes:
        """For a run that may have nothing yet, so that a bare word is another run."""
        is_bare = isinstance(ref, str) and not _NEVER_A_RUN.fullmatch(ref)
        return ref_text(f"{ref}@latest" if is_bare else ref)

    def identify(self, base: BaseLike) -> Base:
        """Collective. Once for each base, since the job goes on with what it loaded at first."""
        session = self._session
        found = b""
        with session.together():
            session.join()
            if session.ranks.rank == 0:
                if repr(base) not in self._bases:
                    self._bases[repr(base)] = _checks.identify(session.run, base)
                found = json.dumps(self._bases[repr(base)]).encode()
        return Base(*json.loads(session.ranks.share(None, found)))

    def check_base(
        self, stack: ExitStack, stored: Stored, saved: Base | None, given: Base | None
    ) -> None:
        """Collective."""
        if saved and saved.path and not given:
            try:
                given = self.identify(Path(saved.path))
            except (InvalidError, NotFoundError) as cause:
                hint = "say where it is now with base="
                raise MismatchError(
                    f"the base of {stored.label} is gone ({cause}): {hint}"
                ) from None
        if not given or (saved and (saved.address, saved.sha256) == (given.address, given.sha256)):
            return
        difference = ""
        if saved and saved.address and given.address:
            pair = [self.open(stack, each) for each in (saved.address, given.address)]
            with self._session.together():
                name = _checks.differing_tensor(*pair) if self._session.ranks.rank == 0 else None
            name = self._session.ranks.share(None, json.dumps(name).encode()).decode()
            if json.loads(name) is None:
                return
            difference = f", whose tensor {name} differs"
        raise MismatchError(
            f"{stored.label} was trained on {f'the base {saved}' if saved else 'no base'}, "
            f'not on {given}{difference}. To go on, pass allow="base"'
        )

    def open(self, stack: ExitStack, ref: Reference) -> Stored:
        """Collective."""
        with self._session.together():
            self._session.join()
            found = self.find(ref)
        handle = create(lib.ckpt_run_checkpoint, self._session.run, found)
        stack.callback(lib.ckpt_checkpoint_close, handle)
        return stack.enter_context(self._session.reading(handle))

    def open_base(self, stack: ExitStack, base: Base | None, is_checked: bool) -> list[Stored]:
        """Collective. A base, its own base, and so on. Files are left out once they have changed,
        unless the first `is_checked` already."""
        chain: list[Stored] = []
        while base and base.address:
            chain.append(self.open(stack, base.address))
            with self._session.together():
                base, is_checked = _checks.base_of(chain[-1]), False
        if not base or not base.path or not (is_checked or self._is_unchanged(base)):
            return chain
        with self._session.together():
            try:
                chain.append(stack.enter_context(opened_weights(base.path, c.WEIGHTS_PICKLES)))
            except Error as cause:  # unless it is in a format that the job reads by its own means
                if cause.status not in (c.EUNSUPPORTED, c.EPICKLED, InvalidError.status):
                    raise
        return chain

    def _is_unchanged(self, base: Base) -> bool:
        """Collective."""
        try:
            return self.identify(Path(base.path or "")).sha256 == base.sha256
        except (InvalidError, NotFoundError):
            return False
