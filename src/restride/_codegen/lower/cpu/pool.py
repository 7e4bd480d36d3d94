"""The code that shares a job among threads.

Handing work to a Python thread takes longer than many whole conversions, so workers stay in compiled code.
The caller posts the job, marks some workers ASSIGNED and starts on it too. Each thread takes chunks from
a share of its own, which is the same in every call and so may still be in its cache, and then from the others'.
When the chunks run out, the caller withdraws from workers that never got going and waits for the rest.
A worker spins briefly after a job, in case another follows, and then sleeps on its lock.

Python knows nothing of the workers. They are started through its C API, and call only its locks, none of which
needs the interpreter. So they outlive its clean-up, and a library such as gevent cannot make coroutines of them.
"""

from __future__ import annotations

from restride._codegen.ir import (
    BOOL,
    I32,
    I64,
    Builder,
    Expr,
    Kernel,
    Memory,
    Op,
    const,
    intrinsic,
    maximum,
    minimum,
    parameter,
    select,
)

# A job: these three 64-bit fields, then the kernel's block of arguments.
_KERNEL, _UNITS, _LONG_CHUNK, _ARGUMENTS = 0, 8, 16, 24

# The pool. Fields that different threads write lie on different cache lines.
ACQUIRE_LOCK, RELEASE_LOCK, GET_THREAD_ID, _BUSY = 0, 8, 16, 24
_JOB, _SRC, _DST, _CHUNK, _PAST_THREADS = 128, 136, 144, 152, 160
# A slot for each thread: the caller's, and then the workers'.
_CALLER, WORKERS, WORKER_BYTES = 256, 512, 256
_STATE, LOCK, POOL, SCRATCH, THREAD_ID, _NEXT_UNIT, _PAST_UNITS = 0, 8, 16, 24, 32, 128, 136

_IDLE, _ASLEEP, _ASSIGNED, _WORKING = range(4)
_SPINS_BEFORE_SLEEP = 8192
"""0.1 ms on an Ice Lake, whose pause is short. That outlasts the Python between two calls on new shapes."""
_CHUNKS_PER_THREAD = 16
SCRATCH_HEADER_BYTES = 320
"""Before a thread's scratch memory: 64 bytes for its floating-point mode, then 256 that kernels may use."""


def build_run() -> Kernel:
    """run(job, src, dst, scratch, pool, helpers)"""
    code = Builder()
    job, src, dst, scratch, pool, helpers = _parameters()
    units = code.let(Memory.at(job).load(_UNITS, I64))
    shares = code.variable(const(0, BOOL))
    with code.when(helpers > 0):
        # If another thread has the pool, the cores are busy already.
        code.set(shares, _replace(pool + _BUSY, 0, 1))
    with code.when(code.get(shares)):
        threads = helpers + 1
        share, past_threads = (units + helpers) // threads, pool + WORKERS + helpers * WORKER_BYTES
        chunk = maximum(
            share // _CHUNKS_PER_THREAD, minimum(Memory.at(job).load(_LONG_CHUNK, I64), share + 1 >> 1)
        )
        for offset, value in (
            (_JOB, job),
            (_SRC, src),
            (_DST, dst),
            (_CHUNK, chunk),
            (_PAST_THREADS, past_threads),
        ):
            code.store(Memory.at(pool), offset, value)
        with code.loop(0, threads) as thread:
            record = Memory.at(pool + _CALLER + thread * WORKER_BYTES)
            code.store(record, _NEXT_UNIT, units * thread // threads)
            code.store(record, _PAST_UNITS, units * (thread + 1) // threads)
        workers = (pool + WORKERS, past_threads, WORKER_BYTES)
        with code.loop(*workers) as worker, code.when(_exchange(worker + _STATE, _ASSIGNED).equals(_ASLEEP)):
            code.effect(Op.CALL, Memory.at(pool).load(RELEASE_LOCK, I64), Memory.at(worker).load(LOCK, I64))
        _take_chunks(code, pool, pool + _CALLER, scratch)
        with code.loop(*workers) as worker:
            _wait_for(code, worker)
        code.let(_exchange(pool + _BUSY, 0))
    with code.otherwise():
        _call_kernel(code, job, src, dst, scratch, const(0, I64), units)
    return code.finish("run")


def build_work() -> Kernel:
    """work(slot), which never returns, unless another thread has the slot already."""
    code = Builder()
    worker = _parameters()[0]
    pool, scratch = (code.let(Memory.at(worker).load(offset, I64)) for offset in (POOL, SCRATCH))
    state, spins = worker + _STATE, code.variable(const(0, I64))
    own_id = intrinsic(Op.CALL, I64, Memory.at(pool).load(GET_THREAD_ID, I64))
    is_first = code.let(intrinsic(Op.ATOMIC_REPLACE, BOOL, worker + THREAD_ID, const(0, I64), own_id))
    with code.when(is_first), code.repeat_while(code.variable(const(1, BOOL))):
        code.effect(Op.PAUSE)
        code.set(spins, code.get(spins) + 1)
        with code.when(_read(state).equals(_ASSIGNED)), code.when(_replace(state, _ASSIGNED, _WORKING)):
            _take_chunks(code, pool, worker, scratch)
            code.let(_exchange(state, _IDLE))
            code.set(spins, const(0, I64))
        with code.when(code.get(spins) > _SPINS_BEFORE_SLEEP), code.when(_replace(state, _IDLE, _ASLEEP)):
            acquire, lock = Memory.at(pool).load(ACQUIRE_LOCK, I64), Memory.at(worker).load(LOCK, I64)
            code.effect(Op.CALL, acquire, lock, const(1, I32))
            code.set(spins, const(0, I64))
    return code.finish("work")


def _take_chunks(code: Builder, pool: Expr, own: Expr, scratch: Expr) -> None:
    job, src, dst, chunk, past = (
        code.let(Memory.at(pool).load(offset, I64)) for offset in (_JOB, _SRC, _DST, _CHUNK, _PAST_THREADS)
    )
    length = code.let(past - pool - _CALLER)
    with code.loop(own, own + length, WORKER_BYTES) as turn:
        record = code.let(select(turn < past, turn, turn - length))
        stop = code.let(Memory.at(record).load(_PAST_UNITS, I64))
        with (
            code.when(_read(record + _NEXT_UNIT) < stop),
            code.repeat_while(more := code.variable(const(1, BOOL))),
        ):
            first = code.let(intrinsic(Op.ATOMIC_ADD, I64, record + _NEXT_UNIT, chunk))
            code.set(more, first + chunk < stop)
            with code.when(first < stop):
                _call_kernel(code, job, src, dst, scratch, first, minimum(first + chunk, stop))


def _call_kernel(
    code: Builder, job: Expr, src: Expr, dst: Expr, scratch: Expr, first: Expr, last: Expr
) -> None:
    # Another library may have told this thread to round otherwise, or to flush subnormals to zero.
    saved = scratch - SCRATCH_HEADER_BYTES
    code.effect(Op.RESET_FLOAT_MODE, saved)
    code.effect(Op.CALL, Memory.at(job).load(_KERNEL, I64), job + _ARGUMENTS, src, dst, scratch, first, last)
    code.effect(Op.RESTORE_FLOAT_MODE, saved)


def _wait_for(code: Builder, worker: Expr) -> None:
    with code.when(~_replace(worker + _STATE, _ASSIGNED, _IDLE)):
        waiting = code.variable(const(1, BOOL))
        with code.repeat_while(waiting):
            code.effect(Op.PAUSE)
            code.set(waiting, _read(worker + _STATE).equals(_WORKING))


def _parameters() -> list[Expr]:
    return [parameter(name) for name in ("arguments", "src", "dst", "scratch", "first", "last")]


def _read(address: Expr) -> Expr:
    return intrinsic(Op.ATOMIC_LOAD, I64, address)


def _exchange(address: Expr, value: int) -> Expr:
    return intrinsic(Op.ATOMIC_EXCHANGE, I64, address, const(value, I64))


def _replace(address: Expr, expected: int, value: int) -> Expr:
    return intrinsic(Op.ATOMIC_REPLACE, BOOL, address, const(expected, I64), const(value, I64))
