/* Moving bytes between memory and an open file.
 *
 * Large aligned transfers bypass the page cache: that saves a copy, and leaves the host's memory
 * to the training job. A filesystem may refuse direct I/O when it is switched on or at any read or
 * write, and the transfer then goes on through the cache. */
#include "backends/posix/internal.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef SYS_cachestat
#define SYS_cachestat 451 /* Linux 6.5 */
#endif

struct transfer {
    int fd;
    const char *path;
    const ckpt_call *call;
    bool writing, direct;
    uint64_t offset;
};

static void set_direct(struct transfer *transfer, bool direct)
{
    if (direct != transfer->direct && fcntl(transfer->fd, F_SETFL, direct ? O_DIRECT : 0) == 0)
        transfer->direct = direct;
}

static bool suits_direct(const void *bytes, uint64_t offset, size_t size)
{
    return size >= DIRECT_SMALLEST && ((uintptr_t)bytes | offset) % DIRECT_ALIGNMENT == 0;
}

/* Moves at least `needed` bytes, or up to the end of the file, in requests within `room`. */
static int move(struct transfer *transfer, uint8_t *bytes, size_t needed, size_t room)
{
    for (size_t done = 0; done < needed;) {
        TRY(ckpt_call_check(transfer->call));
        size_t size = min_u64(room - done, SLICE_BYTES);
        ssize_t moved = transfer->writing
                            ? pwrite(transfer->fd, bytes + done, size, (off_t)transfer->offset)
                            : pread(transfer->fd, bytes + done, size, (off_t)transfer->offset);
        if (moved > 0) {
            done += (size_t)moved;
            transfer->offset += (size_t)moved;
        } else if (moved == 0) {
            return transfer->writing ? fail_errno(ENOSPC, "cannot write %s", transfer->path)
                                     : CKPT_OK;
        } else if (errno == EINVAL && transfer->direct && fcntl(transfer->fd, F_SETFL, 0) == 0) {
            transfer->direct = false;
        } else if (errno != EINTR) {
            return fail_errno(errno, "cannot %s %s", transfer->writing ? "write" : "read",
                              transfer->path);
        }
    }
    return CKPT_OK;
}

static int write_part(struct transfer *transfer, uint8_t *bytes, size_t size)
{
    if (suits_direct(bytes, transfer->offset, size)) {
        size_t whole_blocks = size - size % DIRECT_ALIGNMENT;
        set_direct(transfer, true);
        TRY(move(transfer, bytes, whole_blocks, whole_blocks));
        bytes += whole_blocks;
        size -= whole_blocks;
    }
    set_direct(transfer, false);
    return move(transfer, bytes, size, size);
}

int transfer_write(int fd, const char *path, const ckpt_bytes *parts, size_t count,
                   const ckpt_call *call)
{
    struct transfer transfer = {.fd = fd, .path = path, .call = call, .writing = true};
    for (size_t i = 0; i < count; i++)
        TRY(write_part(&transfer, (uint8_t *)parts[i].data, parts[i].size));
    return CKPT_OK;
}

bool transfer_is_cached(int fd, uint64_t offset, uint64_t size)
{
    struct {
        uint64_t offset, size;
    } range = {offset, size};
    struct {
        uint64_t cached, dirty, in_writeback, evicted, recently_evicted;
    } counts = {0};
    return syscall(SYS_cachestat, fd, &range, &counts, 0) == 0 &&
           counts.cached * (uint64_t)getpagesize() >= size;
}

int transfer_read(int fd, const char *path, uint64_t file_size, uint64_t offset, void *bytes,
                  size_t size, size_t *got, const ckpt_call *call)
{
    struct transfer transfer = {.fd = fd, .path = path, .call = call, .offset = offset};
    size_t needed = offset < file_size ? min_u64(size, file_size - offset) : 0;
    size_t whole_blocks = round_up(needed, DIRECT_ALIGNMENT);
    set_direct(&transfer, suits_direct(bytes, offset, needed) && whole_blocks <= size &&
                              !transfer_is_cached(fd, offset, needed));
    TRY(move(&transfer, bytes, needed, transfer.direct ? whole_blocks : needed));
    *got = transfer.offset - offset;
    return CKPT_OK;
}
