"""The engine's host side, on a device that is simulated in plain Python.

Where a kernel would store a token's key or a sequence's state, the simulation stores the whole
prefix that produced it. So a stale, shared or misplaced page shows at the first read.
"""

from collections import Counter
from dataclasses import replace
from unittest.mock import Mock

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gemma4_yoco.engine import memory
from gemma4_yoco.engine.batching import Kind
from gemma4_yoco.engine.core import Engine
from gemma4_yoco.engine.page_tables import PageTables
from gemma4_yoco.engine.scheduler import Scheduler
from gemma4_yoco.engine.sequence import Sequence
from gemma4_yoco.engine.step_fns import Sampled
from gemma4_yoco.media.item import MediaSpan
from gemma4_yoco.models.forward import SOFT
from kv_layout import Geometry, Group, StateGroup
from kv_layout.offload import Move, Offload, Restore

MAX_LEN = 48


def following(prefix):
    return hash(prefix) % 2


def contents(sequence):
    """Its tokens, with each soft one as its item and its place there."""
    tokens = sequence.tokens.tolist()
    for span in sequence.media:
        tokens[span.start : span.stop] = span.item
    return tuple(tokens)


def add_media(sequence, rng, length, two_way):
    """Items at the same places in every prompt, and mostly the same ones."""
    for start in range(3, sequence.prompt_len - length, 2 * length + 1):
        kind, stop = int(rng.random() < 0.2), start + length
        item = [100 * (kind + 1) + row for row in range(length)]
        sequence.tokens[start:stop] = 2
        sequence.media += (MediaSpan(start, stop, bytes([kind]), two_way, item, "image"),)


class Device:
    """Both the runner and the task."""

    kind, lost = None, False

    def __init__(self, geometry, limits, rng):
        self.geometry, self.limits, self.rng = geometry, limits, rng
        self.pages, self.history, self.rows, self.seen = {}, {}, {}, Counter()
        self.widths = dict(jax.eval_shape(lambda: PageTables.empty(geometry, limits)).widths)
        self.tables = np.full((limits.max_num_seqs + 1, sum(self.widths.values())), -1)

    def set_pages(self, new_pages):
        slots, columns, pages = new_pages[new_pages[:, 0] < len(self.tables)].T
        self.tables[slots, columns] = pages

    def precompile(self, pipelines):
        pass

    def transfer(self, transfers):
        for transfer in transfers:
            self.seen[type(transfer)] += 1
            match transfer:
                case Offload(block, sources):
                    block.pages = [dict(self.page(block.group, page)) for page in sources]
                case Restore(block, targets):
                    for target, page in zip(targets, block.pages, strict=True):
                        self.pages[block.group, target] = dict(page)
                case Move(group, source, target):
                    self.pages[group, target] = dict(self.page(group, source))

    def encode(self, step):
        for item, tokens, start in step.placements:
            own = np.s_[start : start + len(tokens)]
            assert (step.batch.tokens[own] == SOFT).all()
            step.batch.tokens[own] = [item[row] for row in tokens]
            self.seen["cut"] += len(tokens) < len(item)
            if self.limits.two_way:
                owner = np.searchsorted(step.batch.query_starts, start, "right") - 1
                last = step.batch.past_lens[owner] + own.stop - step.batch.query_starts[owner] - 1
                assert len(tokens) == len(item) and (step.batch.horizons[own] == last).all()

    def page(self, group, page):
        assert page < self.limits.pages[group]
        return self.pages.setdefault((group, page), {})

    def launch(self, runner, step):
        self.seen[step.shape.kind] += 1
        assert step.shape in self.shapes or replace_kind(step.shape) in self.shapes
        self.seen[step.shape.kind, "multi-step"] += step.num_steps > 1
        self.grammars = {output.slot for output in step.outputs if output.sequence.has_grammar}
        if self.grammars and step.num_steps > 1:
            self.seen["beside a grammar"] += 1
            assert step.num_steps == 2 and 4 * len(self.grammars) <= len(step.outputs)
        self.seen["bulk"] += len(step.bulk_pages)
        self.set_pages(step.tables.new_pages)
        steps = [self.advance(step) for _ in range(step.num_steps)]
        return lambda: steps

    def by_step(self, step, arrays):
        return arrays

    def advance(self, step):
        batch, results = step.batch, {}
        assert batch.query_lens.max() <= batch.max_query_len
        assert batch.query_lens[: batch.decoding].max(initial=0) <= 1
        for i in np.flatnonzero(batch.query_lens):
            own = np.split(self.tables[step.tables.slots[i]], np.cumsum([*self.widths.values()]))
            rows = dict(zip(self.widths, own, strict=False))
            if i < len(step.slots):
                results[i] = self.decode(rows, step.slots[i], batch.context_lens[i], step)
            else:
                results[i] = self.prefill(rows, batch, i), 0

        decodes, outputs = np.count_nonzero(batch.query_lens[: len(step.slots)]), step.outputs
        assert sum(o.stop - o.start for o in outputs) <= decodes + self.max_rows or step.placements
        new = np.zeros((len(outputs), 1 + self.limits.draft_tokens), int)
        chosen = Sampled(new, None, accepted=np.zeros(len(outputs), int))
        for i, output in enumerate(outputs):
            tokens, accepted = results[step.rows.sequences[i]]
            assert (output.number, step.rows.counts[i]) == (i, output.stop - output.start)
            assert step.rows.counts[: i + 1].sum() == output.place.stop
            if output.chooses:
                self.history[output.slot] = tokens = (*tokens, following(tokens))
            new[i, : 1 + accepted], chosen.accepted[i] = tokens[-1 - accepted :], accepted
        return chosen

    def prefill(self, rows, batch, i):
        past, new = batch.past_lens[i], batch.tokens[slice(*batch.query_starts[i : i + 2])]
        # The global group's last key stands for all that the sequence has been fed.
        page, place = self.cell("global", rows, past - 1) if past else ({0: ()}, 0)
        tokens = (*page[place], *new.tolist())
        self.feed(rows, tokens, past)
        return tokens

    def decode(self, rows, slot, bound, step):
        tokens, kind = self.history[slot][:bound], step.shape.kind
        is_new = tokens == self.history[slot]
        assert is_new or step.num_steps == 1 or slot in self.grammars  # no other is wasted
        past, room = len(tokens) - 1, min(bound - len(tokens), self.limits.draft_tokens)
        room = room if kind is Kind.DRAFT else 0
        accepted = int(self.rng.integers(room + 1))
        for _ in range(accepted):
            tokens = (*tokens, following(tokens))
        self.feed(rows, (*tokens, *["rejected"] * (room - accepted)), past)
        return tokens, accepted

    def feed(self, rows, tokens, past):
        for group in self.geometry.groups:
            if not isinstance(group, Group):
                state = self.page(group.name, rows[group.name][0])
                assert not past or state["state"] == tokens[:past]
                state["state"] = tokens
                continue
            for position in range(past, len(tokens)):
                page, place = self.cell(group.name, rows, position)
                page[place] = tokens[: position + 1]
            for position in range(max(past - (group.window or MAX_LEN) + 1, 0), len(tokens)):
                page, place = self.cell(group.name, rows, position)
                assert page[place] == tokens[: position + 1]

    def cell(self, group, rows, position):
        column, place = divmod(position, self.geometry.page_size)
        page = rows[group][column % len(rows[group])]
        assert page >= 0
        return self.page(group, page), place

    def receive(self, output, values):
        sequence = output.sequence
        given = range(output.start, min(output.stop, sequence.prompt_len - 1))
        self.rows.setdefault(sequence, []).extend(given)
        count = 1 + values.accepted[output.number] if output.chooses else 0
        for token in values.tokens[output.number, :count]:
            sequence.append(token)
        return sequence.num_tokens > sequence.length


def replace_kind(shape):
    return shape._replace(kind=Kind.MIXED) if shape.kind is Kind.PREFILL else None


def simulate(geometry, spare, seed, media=(0, False), **features):
    """Random arrivals and cancellations, in pools that hold one sequence and `spare` bytes more."""
    rng = np.random.default_rng(seed)
    step = max(features["max_batch_tokens"], 2 * features.get("draft_tokens", 0) + 1)
    budget = memory.bytes_needed(geometry, MAX_LEN, 1, step) + spare
    limits = memory.fit(geometry, budget, MAX_LEN, max_model_len=MAX_LEN, **features)
    limits = replace(limits, two_way=media[1])
    device = Device(geometry, limits, rng)
    engine = Engine(device, geometry, limits, progress=False)
    device.shapes = {*engine.scheduler.packer.shapes(), *engine.scheduler.packer.media_shapes()}
    if seed % 4 == 3:  # as while a server starts
        engine.scheduler.ready = engine.scheduler.packer.shapes_by_need()[0]

    stems, coming = rng.integers(2, size=(3, MAX_LEN)), []
    for _ in range(30):
        size = int(rng.integers(1, MAX_LEN))
        prompt = stems[rng.integers(3), :size].copy()
        prompt[rng.integers(2 * size) :] ^= 1
        first = int(rng.integers(size)) if rng.random() < 0.2 else size - 1
        coming.append(Sequence(prompt, first, int(rng.integers(size, MAX_LEN)), first))
        coming[-1].has_grammar, coming[-1].client = size % 8 == 0, size % 3 or None
        if media[0]:
            add_media(coming[-1], rng, *media)
    sequences, cancelled = coming[:], set()

    def poll():
        while coming and rng.random() < 0.3:
            engine.scheduler.waiting.append(coming.pop())
        if (arrived := sequences[len(coming) :]) and rng.random() < 0.1:
            cancelled.add(sequence := arrived[rng.integers(len(arrived))])
            engine.end(sequence)

    device.max_rows = (1, 1000, 3)[seed % 3]
    while coming:
        engine.run((), device, poll, device.max_rows)

    for sequence in sequences:
        tokens, rows = contents(sequence), device.rows.get(sequence, [])
        for position in range(sequence.prompt_len, sequence.num_tokens):
            assert tokens[position] == following(tokens[:position])
        if sequence not in cancelled:
            assert sequence.num_tokens == sequence.length + 1
            assert rows == list(range(sequence.owner, sequence.prompt_len - 1))
    allocator = engine.scheduler.allocator
    assert {name: allocator.free_pages(name) for name in limits.pages} == limits.pages
    return device.seen + Counter(vars(engine.scheduler.counters))


def geometry_of(kind, window=5, page_size=2):
    other = {
        "plain": (),
        "sliding": (Group("sliding", 1, 1, 1, window),),
        "recurrent": (StateGroup("state", 1, 2, 3, 1, 1, 1),),
    }[kind]
    return Geometry((Group("global", 1, 1, 1), *other), page_size=page_size)


@settings(max_examples=80)
@given(
    kind=st.sampled_from(["plain", "sliding", "recurrent"]),
    window=st.integers(1, 20),
    page_size=st.sampled_from([1, 2, 4, 16]),
    spare=st.sampled_from([0, 100, 400, 4000, 100_000]),
    seed=st.integers(0, 999),
    max_num_seqs=st.sampled_from([1, 3, 64]),
    max_batch_tokens=st.sampled_from([1, 5, 16, 18, 100]),
    caching=st.sampled_from([(False, 0), (True, 0), (True, 100), (True, 3000)]),
    drafts=st.sampled_from([0, 0, 1, 4]),
    decode_steps=st.sampled_from([1, 3, 8]),
)
def test_every_sequence_reads_its_own_past_and_every_page_comes_back(
    kind,
    window,
    page_size,
    spare,
    seed,
    max_num_seqs,
    max_batch_tokens,
    caching,
    drafts,
    decode_steps,
):
    simulate(
        geometry_of(kind, window, page_size),
        spare,
        seed,
        max_num_seqs=max_num_seqs,
        max_batch_tokens=max_batch_tokens,
        prefix_cache=caching[0],
        host_cache_bytes=caching[1],
        draft_tokens=0 if kind == "recurrent" else drafts,
        decode_steps=decode_steps,
    )


@settings(max_examples=25)
@given(
    window=st.integers(1, 20),
    page_size=st.sampled_from([1, 2, 4, 16]),
    spare=st.sampled_from([0, 100, 400, 100_000]),
    seed=st.integers(0, 999),
    max_num_seqs=st.sampled_from([1, 3, 64]),
    max_batch_tokens=st.sampled_from([9, 10, 18, 100]),
    host=st.sampled_from([0, 3000]),
    drafts=st.sampled_from([0, 2]),
    media=st.sampled_from([(2, True), (9, True), (5, False), (13, False)]),
)
def test_media_read_their_own_past_and_a_two_way_image_is_never_cut(
    window, page_size, spare, seed, max_num_seqs, max_batch_tokens, host, drafts, media
):
    sizes = {"max_num_seqs": max_num_seqs, "max_batch_tokens": max_batch_tokens}
    features = sizes | {"prefix_cache": True, "host_cache_bytes": host, "draft_tokens": drafts}
    simulate(geometry_of("sliding", window, page_size), spare, seed, media, **features)


def test_the_simulation_resumes_at_the_ends_of_media():
    features = {"max_num_seqs": 3, "max_batch_tokens": 10, "prefix_cache": True}
    seen = simulate(geometry_of("sliding", 9, 16), 100_000, 1, (9, True), **features)
    assert seen[Move] and seen["cached_tokens"]


def test_a_last_token_that_drafts_reached_early_is_not_published_as_fed():
    features = {"max_num_seqs": 1, "max_batch_tokens": 16, "prefix_cache": True, "draft_tokens": 4}
    assert simulate(geometry_of("plain"), 0, 208, **features)["cached_tokens"]


def test_multi_step_drafts_fit_a_sliding_table_that_is_sized_for_small_steps():
    features = {"max_num_seqs": 1, "max_batch_tokens": 6, "draft_tokens": 1, "decode_steps": 8}
    assert simulate(geometry_of("sliding", 3, 1), 0, 0, **features)[Kind.DRAFT, "multi-step"]


@pytest.mark.parametrize(
    ("decoding", "own"),
    [
        ({"draft_tokens": 2}, (Kind.DRAFT, "accepted")),
        ({"draft_tokens": 1, "decode_steps": 2}, ((Kind.DRAFT, "multi-step"), "accepted")),
        ({"decode_steps": 4}, ((Kind.DECODE, "multi-step"),)),
    ],
)
def test_the_simulation_meets_every_event(decoding, own):
    seen = simulate(
        geometry_of("sliding"),
        spare=100,
        seed=0,
        max_num_seqs=4,
        max_batch_tokens=8,
        prefix_cache=True,
        host_cache_bytes=3000,
        **decoding,
    )
    events = (Kind.MIXED, Offload, Restore, "preemptions", "cached_tokens", *own)
    assert all(seen[event] for event in events), seen


def engine_of(limits, kind="sliding"):
    device = Device(geometry := geometry_of(kind), limits, np.random.default_rng(0))
    engine = Engine(device, geometry, limits, progress=False)
    device.shapes, device.max_rows = set(engine.scheduler.packer.shapes()), 1000
    return engine, device


def test_a_long_answer_sends_none_of_the_windows_that_it_sheds_to_the_host():
    engine, device = engine_of(memory.Limits(48, 1, 8, {"global": 24, "sliding": 8}, True, 3000))
    engine.run([Sequence(np.ones(1, np.int32), 0, 47)], device)
    assert not device.seen[Offload]


def test_a_prompt_that_does_not_fit_is_not_matched_again_in_every_step(monkeypatch):
    engine, device = engine_of(memory.Limits(48, 2, 8, {"global": 24, "sliding": 24}, True))
    monkeypatch.setattr(
        engine.scheduler.prefixes, "match", Mock(wraps=engine.scheduler.prefixes.match)
    )
    engine.run([Sequence(np.full(n, n, np.int32), n - 1, 47) for n in (4, 46)], device)
    assert device.seen[Kind.DECODE] > 40 and engine.scheduler.prefixes.match.call_count < 6


@pytest.mark.parametrize(
    ("length", "sizes"),
    [(1, [16]), (4000, [4096]), (4200, [4096, 128]), (17000, [8192, 8192, 1024])],
)
def test_a_prompt_is_cut_so_that_little_is_padding_and_only_its_end_has_a_row(length, sizes):
    limits = memory.Limits(32768, 1, 8192, {"global": 2048})
    scheduler = Scheduler(replace(geometry_of("plain"), page_size=16), limits)
    scheduler.waiting.append(Sequence(np.ones(length, np.int32), length - 1, length))
    steps = list(iter(scheduler.next_step, None))
    assert [step.batch.num_tokens for step in steps] == sizes
    assert [step.shape.rows for step in steps] == [0] * (len(sizes) - 1) + [1]


def scheduler_of(max_num_seqs, max_batch_tokens, kind="plain"):
    geometry = geometry_of(kind, page_size=16)
    pages = {group.name: 2**14 for group in geometry.groups}
    return Scheduler(geometry, memory.Limits(2**17, max_num_seqs, max_batch_tokens, pages, True))


def prompted(tokens, new=1, **fields):
    sequence = Sequence(np.array(tokens, np.int32), len(tokens) - 1, len(tokens) + new - 1)
    vars(sequence).update(fields)
    return sequence


def test_a_short_prompt_shares_a_step_with_long_ones_that_came_first():
    scheduler, short = scheduler_of(8, 8192), prompted([1] * 10)
    scheduler.waiting.extend(prompted([n] * 120_000) for n in (2, 3))
    scheduler.next_step()
    scheduler.waiting.append(short)
    step = scheduler.next_step()
    assert [output.sequence for output in step.outputs] == [short]
    assert step.batch.query_starts[-1] == 8192


def test_drafts_go_on_between_the_steps_of_a_long_prompt():
    geometry = geometry_of("plain", page_size=16)
    scheduler = Scheduler(geometry, memory.Limits(4096, 2, 512, {"global": 512}, draft_tokens=3))
    scheduler.waiting.extend([talker := prompted([1] * 9, new=99), prompted([2] * 1400)])
    kinds = []
    for _ in range(6):
        kinds.append(scheduler.next_step().shape.kind)
        if kinds[-1] is Kind.DRAFT:
            scheduler.confirm(talker, 3)
    assert kinds == [Kind.PREFILL, Kind.DRAFT, Kind.MIXED, Kind.DRAFT, Kind.MIXED, Kind.DRAFT]


def test_a_decode_step_sends_only_new_pages_and_a_long_hit_goes_ahead_in_bulk():
    scheduler = scheduler_of(2, 8192)
    scheduler.waiting.append(prompted([1] * 100_000, new=40))
    decodes = [s for s in iter(scheduler.next_step, None) if not s.shape.has_prompts]
    sent = [np.count_nonzero(step.tables.new_pages[:, 0] < 2) for step in decodes]
    assert {step.tables.new_pages.shape for step in decodes} == {(1, 3)} and sum(sent) == 3

    scheduler.waiting.append(prompted([1] * 100_000))
    step = scheduler.next_step()
    entries = np.concatenate([step.tables.new_pages, *step.bulk_pages])
    assert len(step.bulk_pages) == 1
    assert entries[entries[:, 0] < 2, 1].tolist() == list(range(100_000 // 16))


def test_short_prompts_leave_half_of_each_step_to_a_long_one():
    scheduler, long = scheduler_of(64, 512), prompted([0] * 2560)
    scheduler.waiting.extend([long, *(prompted([n + 1] * 100) for n in range(200))])
    for _ in range(10):
        scheduler.next_step()
    assert long.num_computed == 2560


@pytest.mark.parametrize(
    ("length", "sizes"),
    [(1536, [2048]), (1280, [1024, 256]), (6144, [4096, 2048]), (32_000, [8192] * 4)],
)
def test_a_prompt_is_split_only_where_padding_would_cost_more(length, sizes):
    scheduler = scheduler_of(8, 8192)
    scheduler.waiting.append(prompted([0] * length))
    assert [shape.tokens for shape in scheduler.preview()] == sizes


def test_one_clients_choices_leave_slots_to_others():
    scheduler, other = scheduler_of(16, 512), prompted([2])
    scheduler.waiting.extend(prompted([1], 100, client="many") for _ in range(128))
    scheduler.next_step()
    assert len(scheduler.running) == 14
    scheduler.waiting.append(other)
    assert other in [output.sequence for output in scheduler.next_step().outputs]


@pytest.mark.parametrize("clients", [2, 5])
def test_several_clients_choices_together_leave_slots_to_others(clients):
    scheduler, other = scheduler_of(32, 512), prompted([2])
    scheduler.waiting.extend(prompted([1], 4, client=n // 128) for n in range(128 * clients))
    for _ in range(3):
        scheduler.next_step()
    scheduler.waiting.append(other)
    for _ in range(7):  # time for a few of the choices, and far too little for all
        scheduler.next_step()
    assert other.num_computed == 1
    assert Counter(sequence.client for sequence in scheduler.running)[1] == 2


@pytest.mark.parametrize(("common", "own", "cached"), [(200, 30, 192), (40, 0, 32), (40, 200, 0)])
def test_prompts_that_arrive_together_compute_a_long_common_prefix_once(common, own, cached):
    scheduler = scheduler_of(8, 8192)
    sequences = [prompted([0] * common + [n + 1] * own) for n in range(4)]
    scheduler.waiting.extend(sequences)
    assert len(list(iter(scheduler.next_step, None))) == (2 if cached else 1)
    assert [sequence.num_cached for sequence in sequences] == [0, cached, cached, cached]


def test_only_prompts_with_the_same_salt_share_pages():
    scheduler = scheduler_of(8, 8192)
    sequences = [prompted([0] * 100, cache_salt=salt) for salt in (None, "a", "", "a", None)]
    scheduler.waiting.extend(sequences)
    list(iter(scheduler.next_step, None))
    assert [sequence.num_cached for sequence in sequences] == [0, 0, 0, 96, 96]


@pytest.mark.parametrize("length", range(64, 81))
def test_a_recurrent_chats_next_turn_hits_though_it_drops_the_prompts_last_tokens(length):
    scheduler = scheduler_of(8, 8192, "recurrent")
    first, second = prompted([0] * length + [1] * 4), prompted([0] * length + [2] * 40)
    for turn in (first, second):
        scheduler.waiting.append(turn)
        list(iter(scheduler.next_step, None))
    assert second.num_cached >= 48
