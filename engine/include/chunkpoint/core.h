/* Limits, handles, tensors and operations. Include chunkpoint.h. */
#ifndef CHUNKPOINT_CORE_H
#define CHUNKPOINT_CORE_H

#include <chunkpoint/status.h>
#include <chunkpoint/table.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Input past a limit gives CKPT_ELIMIT. */
enum {
    CKPT_MAX_DIMS = 32,
    CKPT_MAX_NAME_BYTES = 4096, /* of a tensor, blob or file */
    CKPT_MAX_LABEL_BYTES = 256, /* of a run, metric, tag or attachment */
    CKPT_MAX_ENTRIES = 4000000, /* tensors, blobs and files in one checkpoint */
    CKPT_MAX_METRICS = 10000,   /* metrics, and tags, given in one call */
    CKPT_MAX_RULES = 256,       /* in one policy */
    CKPT_MAX_METADATA_BYTES = 1 << 22,
    CKPT_MAX_RANKS = 1 << 20,
    CKPT_MAX_NAN_NAMES = 8, /* in a ckpt_info */
    CKPT_ID_SIZE = 33       /* 32 hex digits and a terminator */
};

typedef struct ckpt_store ckpt_store;
typedef struct ckpt_run ckpt_run;
typedef struct ckpt_save ckpt_save;
typedef struct ckpt_checkpoint ckpt_checkpoint;
typedef struct ckpt_load ckpt_load;
typedef struct ckpt_list ckpt_list;
typedef struct ckpt_op ckpt_op;
typedef struct ckpt_watch ckpt_watch;
typedef struct ckpt_weights ckpt_weights;

/* ---- Tensors ---- */

typedef enum ckpt_dtype {
    CKPT_DTYPE_NONE = 0,
    CKPT_BOOL = 1,
    CKPT_U8 = 2,
    CKPT_I8 = 3,
    CKPT_U16 = 4,
    CKPT_I16 = 5,
    CKPT_U32 = 6,
    CKPT_I32 = 7,
    CKPT_U64 = 8,
    CKPT_I64 = 9,
    CKPT_F16 = 10,
    CKPT_BF16 = 11,
    CKPT_F32 = 12,
    CKPT_F64 = 13,
    CKPT_C64 = 14,
    CKPT_C128 = 15,
    CKPT_F8_E4M3 = 16,
    CKPT_F8_E5M2 = 17,
    CKPT_F8_E8M0 = 18,
    CKPT_F8_E4M3FNUZ = 19,
    CKPT_F8_E5M2FNUZ = 20,
    CKPT_F4 = 21,
    CKPT_F6_E2M3 = 22,
    CKPT_F6_E3M2 = 23
} ckpt_dtype;

/* Names are those of safetensors ("BF16"), and are parsed in either case. An unknown dtype gives
 * NULL, CKPT_DTYPE_NONE or 0. */
CKPT_API const char *ckpt_dtype_name(ckpt_dtype dtype);
CKPT_API ckpt_dtype ckpt_dtype_parse(const char *name);
CKPT_API unsigned ckpt_dtype_bits(ckpt_dtype dtype);

/* Each kind has its own names. Blobs and files read as one-dimensional CKPT_U8 tensors. */
typedef enum ckpt_kind {
    CKPT_TENSOR = 0,
    CKPT_BLOB = 1,
    CKPT_FILE = 2 /* a blob named by a relative path, which export writes as a file */
} ckpt_kind;

enum {
    /* The piece is elements [first, first + count) of the flattened tensor. */
    CKPT_PIECE_FLAT = 1 << 0,
    /* Each rank has its own entry of this name: RNG state, a data cursor. */
    CKPT_PIECE_PER_RANK = 1 << 1,
    /* Copies on several ranks may differ, and the lowest rank's is saved: BatchNorm statistics.
     * Without this flag, differing copies fail the save. */
    CKPT_PIECE_LOWEST_RANK = 1 << 2,
    /* A hint that the values will not change, so they are packed apart from those that will. */
    CKPT_PIECE_FROZEN = 1 << 3,
    /* `data` is memory of the calling thread's current CUDA device: see "GPUs" below. */
    CKPT_PIECE_DEVICE = 1 << 4,
    /* For a device piece of a save: it will not change before ckpt_run_fence is called, so its
     * stream need not wait for the copy until then. */
    CKPT_PIECE_DEFERRED = 1 << 5
};

/* Supplies (for a save) or takes (for a load) `size` bytes at `offset` of a piece's row-major
 * bytes. It is called from several threads at once, in any order. `bytes` may have any alignment,
 * and in a load it must not be changed. */
typedef int (*ckpt_stream_fn)(void *arg, uint64_t offset, void *bytes, size_t size);

/* All or part of a tensor, and the memory that holds it or is to receive it.
 *
 * A piece is the whole tensor, a box (`offset` and `extent`) or a flat range. The pieces of a save,
 * over all ranks, must tile each tensor. Pieces of dtypes narrower than a byte must start and end
 * their rows on whole bytes, and take no strides. */
typedef struct ckpt_piece {
    uint32_t struct_size;
    uint32_t flags;
    const char *name;
    ckpt_kind kind;
    ckpt_dtype dtype; /* a load checks it unless it is 0 */
    uint32_t ndim;
    uint32_t rank;         /* for a load with CKPT_PIECE_PER_RANK: whose entry */
    const int64_t *shape;  /* of the whole tensor; a load checks it unless it is NULL */
    const int64_t *offset; /* of a box; NULL with an extent means the origin */
    const int64_t *extent;
    int64_t first, count;
    const int64_t *strides; /* in elements, one for each dimension of a box or whole tensor and one
                               for a flat range; NULL for row-major */
    void *data;             /* the piece's first element; may be NULL if it has none */
    uint64_t size;         /* in bytes: the length of a saved blob or file. Elsewhere, if not 0, the
                              room at `data`, which is checked for row-major pieces */
    ckpt_stream_fn stream; /* in place of `data` */
    void *stream_arg;
    void *device_stream; /* a cudaStream_t, the same for all device pieces of a save or load */
} ckpt_piece;

#define CKPT_PIECE_INIT CKPT_STRUCT_INIT(ckpt_piece)

/* ---- Operations ---- */

typedef struct ckpt_progress {
    uint32_t struct_size;
    uint64_t done_bytes, total_bytes; /* before compression; the total may grow while it runs */
    uint64_t written_bytes;           /* put in storage by this process */
    uint64_t read_bytes;              /* of packs, fetched from storage */
    uint64_t reused_bytes;            /* of total_bytes, found to be stored already */
    uint64_t freed_bytes;
    uint64_t stall_us; /* how long submitting a save held the caller */
    uint64_t elapsed_us;
    char id[CKPT_ID_SIZE]; /* the checkpoint that a finished save or import made */
} ckpt_progress;

#define CKPT_PROGRESS_INIT CKPT_STRUCT_INIT(ckpt_progress)
#define CKPT_FOREVER (-1)

/* Returns the operation's result and sets its message, or CKPT_EPENDING after `timeout_ms`, which
 * may be 0 or CKPT_FOREVER. A captured save whose storage is stuck in a system call gives
 * CKPT_ETIMEDOUT, and so does every later save of its run until that call returns. */
CKPT_API int ckpt_op_wait(ckpt_op *op, int64_t timeout_ms);

/* Asks the operation to stop, and does not wait. A save that has committed still succeeds. */
CKPT_API void ckpt_op_cancel(ckpt_op *op);

/* Fills in `progress`, which starts as CKPT_PROGRESS_INIT, during the operation or after it. */
CKPT_API int ckpt_op_progress(ckpt_progress *progress, ckpt_op *op);

/* Why it failed, or "" if it has not. The handle owns the text. */
CKPT_API const char *ckpt_op_error(ckpt_op *op);

/* The findings of a finished operation, also of a failed one; else NULL. The handle owns them. */
CKPT_API const ckpt_table *ckpt_op_report(ckpt_op *op);

/* Waits for the operation to end, except a captured save, which goes on under its run. */
CKPT_API void ckpt_op_close(ckpt_op *op);

#ifdef __cplusplus
}
#endif
#endif
