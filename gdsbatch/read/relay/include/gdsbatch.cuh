// Lets a kernel read from a file. `gdsbatch.open_queue(path).run(kernel, ...)` gives the kernel a
// `gdsbatch::Queue` as its first argument, and relays its requests to the storage while it runs.
//
// Any thread may call these functions, independently of other threads. Every wait has a timeout.
// Users keep compiled kernels across releases, so the layout of these structs and words never changes.

#pragma once

namespace gdsbatch {

enum Status : unsigned {
    PENDING,     // Not there yet.
    DONE,        // The bytes are at their destination, and this thread sees them.
    BAD_RANGE,   // It lies outside the file, or its destination outside the kernel's arrays.
    QUEUE_FULL,  // There are as many tickets out as the queue has room for.
    TIMED_OUT,   // The relay gave no answer in time, to this thread or to another.
    STOPPED,     // The relay has stopped, after a failed read or an interrupt.
};

// A posted request. It keeps its place in the queue until `poll` or `wait` has seen it end.
struct Ticket {
    unsigned slot, turn;
    Status status;
};

class Queue {
public:
    // Asks for `size` bytes at `offset` of the file. `destination` is in one of the array arguments.
    __device__ Ticket post(long long offset, long long size, void* destination) const {
        if (const Status status = halted()) return {0, 0, status};
        if (atomicAdd(&counters->tickets, 1u) >= capacity) {
            atomicSub(&counters->tickets, 1u);
            counters->was_full = 1;
            return {0, 0, QUEUE_FULL};
        }
        // Some slot is free, though others may keep getting there first.
        for (const long long start = now();;) {
            const unsigned slot = atomicAdd(&counters->next, 1u) % capacity;
            const unsigned before = atomicOr(turns + slot, TAKEN);
            if (before & TAKEN) {
                if (is_overdue(start)) return {0, 0, TIMED_OUT};
                continue;
            }
            requests[slot] = {offset, size, destination};
            // The request, and this thread's use of the destination, come before the relay's.
            __threadfence_system();
            posted[slot] = before + TURN;
            return {slot, before + TURN, PENDING};
        }
    }

    // The request's status, without waiting.
    __device__ Status poll(Ticket& ticket) const {
        if (ticket.status != PENDING) return ticket.status;
        const unsigned answer = answers[ticket.slot];
        if (answer - answer % TURN != ticket.turn) return ticket.status = halted();
        __threadfence_system();
        // Only the first copy of a ticket frees its slot.
        const unsigned held = (ticket.turn - TURN) | TAKEN;
        if (atomicCAS(turns + ticket.slot, held, ticket.turn) == held) atomicSub(&counters->tickets, 1u);
        return ticket.status = Status(answer % TURN);
    }

    // Waits until the request has ended. The result is never PENDING.
    __device__ Status wait(Ticket& ticket) const {
        const long long start = now();
        for (unsigned pause = 1000; poll(ticket) == PENDING; pause += pause < 16000 ? pause / 4 : 0) {
            if (is_overdue(start)) return ticket.status = TIMED_OUT;
            __nanosleep(pause);
        }
        return ticket.status;
    }

    // `post` and `wait` in one.
    __device__ Status read(long long offset, long long size, void* destination) const {
        Ticket ticket = post(offset, size, destination);
        return wait(ticket);
    }

    // The rest is private in all but name: gdsbatch/read/relay/board.py fills it in, and describes it.
    static constexpr unsigned TAKEN = 1, TURN = 8;
    struct Request { long long offset, size; void* destination; };
    struct Counters { unsigned tickets, next; volatile unsigned was_full, timed_out; };

    Request* requests;
    volatile unsigned* posted;
    const volatile unsigned* answers;
    unsigned* turns;
    Counters* counters;
    long long capacity, nanoseconds;

private:
    __device__ static long long now() {
        long long time;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
        return time;
    }

    // One time-out ends every wait, so that a loop of reads does not pay it at every step.
    __device__ bool is_overdue(long long start) const {
        if (now() - start > nanoseconds) counters->timed_out = 1;
        return counters->timed_out;
    }

    __device__ Status halted() const {
        return answers[capacity] ? STOPPED : counters->timed_out ? TIMED_OUT : PENDING;
    }
};

}  // namespace gdsbatch
