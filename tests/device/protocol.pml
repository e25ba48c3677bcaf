/* The posting protocol of ringbell_device.cuh, for spin, with the header's names. It has a tiny ring
 * and counter, and takes memory as sequentially consistent: orderings.txt holds the fences.
 *
 * Each thread posts up to GROUP WQEs at once, and any WAITERS of them then wait. With FAULTS, the NIC
 * may fail any WQE, and any thread may give up.
 * spin checks the assertions, and that no thread waits for ever. */

#define COUNTER (2 * DEPTH)
#define NONE 255

byte reserved, ready, done, arrived, waiters;
bool error;
/* What the NIC has been rung for, has completed, and has completed without an error. */
byte rung, completed, succeeded;
/* The position that each slot was last written for, and the counter of each CQE. */
byte ring[DEPTH] = NONE, counter[DEPTH] = NONE;
bool is_error[DEPTH];

mtype = { ok, pending, failed };

#define SLOT(end) (((end) - 1) % DEPTH)
#define IS_SUCCESS(end) (counter[SLOT(end)] == ((end) - 1) % COUNTER && !is_error[SLOT(end)])
#define IS_WRITTEN(end) ((end) <= ready)
#define IS_LAPPED(end) (ready >= (end) + DEPTH)
/* Looking again is of use. A thread that blocks on this would spin in the header. */
#define HAS_NEWS(end) (error || (end) <= done || IS_WRITTEN(end) && (IS_LAPPED(end) || IS_SUCCESS(end) || is_error[SLOT(end)]))

inline look(end, holds_slot) {
    if
    :: end <= done -> now = ok
    :: else ->
        if
        :: !IS_WRITTEN(end) -> now = pending
        :: IS_WRITTEN(end) && !holds_slot && IS_LAPPED(end) -> now = ok
        :: else -> now = (IS_SUCCESS(end) -> ok : (is_error[SLOT(end)] -> failed : pending))
        fi
    fi
}

active proctype nic() {
end:
    do
    :: atomic {
        completed < rung ->
        assert(ring[completed % DEPTH] == completed);
        if
        :: succeeded == completed -> succeeded++
        :: FAULTS
        fi;
        counter[completed % DEPTH] = completed % COUNTER;
        is_error[completed % DEPTH] = succeeded <= completed;
        completed++
    }
    od
}

active [THREADS] proctype thread() {
    byte start, stop;
    mtype now;
    bool rings;

    /* The threads are alike, so they may as well reserve in order. */
    atomic {
        arrived == _pid - 1 -> arrived++;
        start = reserved;
        select(stop : 1 .. GROUP);
        stop = start + stop;
        reserved = stop
    }
    if
    :: FAULTS && !error -> goto give_up
    :: true
    fi;

    do
    :: HAS_NEWS(stop - DEPTH) ->
        if
        :: error -> goto leave
        :: else -> look(stop - DEPTH, true)
        fi;
        if
        :: now == ok -> break
        :: now == failed -> goto give_up
        :: else
        fi
    od;
    atomic {
        assert(stop - DEPTH <= succeeded);
        ring[start % DEPTH] = start;
        ring[(stop - 1) % DEPTH] = stop - 1;
        now = 0
    }

    rings = reserved == stop || start / BATCH != stop / BATCH;
    if
    :: ready == start
    :: ready != start && error -> goto leave
    fi;
    if
    :: rings -> atomic { assert(rung < stop); rung = stop; rings = false }
    :: else
    fi;
    atomic { ready = (stop > ready -> stop : ready); start = 0 }

    if
    :: goto leave
    :: atomic { waiters < WAITERS -> waiters++ }
    fi;
    do
    :: HAS_NEWS(stop) ->
        look(stop, false);
        if
        :: now == ok -> break
        :: now == failed || now == pending && error -> goto give_up
        :: else
        fi
    od;
    atomic { assert(stop <= succeeded); done = (stop > done -> stop : done); goto leave }

give_up:
    error = true;
leave:
    atomic { start = 0; stop = 0; now = 0; rings = false }
}
