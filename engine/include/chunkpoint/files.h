/* Imports, exports, and weights outside a store. Include chunkpoint.h. */
#ifndef CHUNKPOINT_FILES_H
#define CHUNKPOINT_FILES_H

#include <chunkpoint/load.h>
#include <chunkpoint/run.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Files in and out ---- */

enum {
    CKPT_IMPORT_RAW = 1 << 0 /* keep every file byte for byte, unparsed */
};

/* Reads weights in PyTorch's own formats, which the engine cannot; the Python package has one. It
 * is called on the operation's thread, and gives whole tensors and blobs as pieces that stay valid
 * until its next call or the operation's end. Columns of `files`: root and path (together, the name
 * for messages), format ("torch.save", "dcp.metadata", "dcp.data" or "zero"), prefix (for its
 * tensors' names; files that share one belong together), local (a path to open) and names (a JSON
 * array of the tensors that an index puts in the file, or null). */
typedef int (*ckpt_pickle_fn)(void *arg, const ckpt_table *files, const ckpt_piece **pieces,
                              size_t *count);

typedef struct ckpt_import_options {
    uint32_t struct_size;
    uint32_t flags;
    const ckpt_save_options *save;
    ckpt_pickle_fn read_pickles; /* without it, such weights give CKPT_EPICKLED */
    void *read_pickles_arg;
} ckpt_import_options;

#define CKPT_IMPORT_OPTIONS_INIT CKPT_STRUCT_INIT(ckpt_import_options)

/* Saves a safetensors file, a model folder, or any other file or folder as a checkpoint. The source
 * is a path, or an s3:// or hf:// address. It is checked before the store is touched. */
CKPT_API int ckpt_store_import(ckpt_op **op, ckpt_store *store, const char *source, const char *run,
                               int64_t step, const ckpt_import_options *options);

/* Imports each folder in `source` that is named for a step, such as checkpoint-500 or
 * global_step500, with the metrics that its trainer_state.json has for that step. Unless the save's
 * flags say to overwrite, a step that the run has is compared with its folder byte for byte, and
 * one that has been removed stays so. A folder that differs, is half-written or is refused is
 * skipped, and gives CKPT_EINCOMPLETE at the end. The save's options may hold no metrics or tags.
 * Report: folder, step, action ("imported", "present", "removed" or "skipped"), id, logical_bytes,
 * new_bytes, problem. */
CKPT_API int ckpt_store_import_run(ckpt_op **op, ckpt_store *store, const char *source,
                                   const char *run, const ckpt_import_options *options);

/* Attaches a file or folder to a checkpoint, live or removed, under `name` (NULL for the source's
 * own). It replaces an attachment of that name, and outlives the checkpoint's weights. */
CKPT_API int ckpt_store_attach(ckpt_op **op, ckpt_store *store, const char *address,
                               const char *source, const char *name);

enum {
    CKPT_EXPORT_OVERWRITE = 1 << 0, /* replace files that are in the way */
    /* Add the frozen tensors that a save left to its base. A model's folder always has them. */
    CKPT_EXPORT_WITH_BASE = 1 << 1,
    /* Add a LoRA adapter into its base's weights, and write those as a transformers folder. Any
     * other adapter, and a quantized base, give CKPT_EUNSUPPORTED. */
    CKPT_EXPORT_MERGE_ADAPTER = 1 << 2
};

/* A save from Python describes its transformers and PEFT models. A folder of one has its weights
 * under the names that its library gives them on disk, with its config and tokenizer. */
typedef enum ckpt_export_format {
    /* The model whose prefix `strip` or `only` is, or with neither the state's only module, if it
     * is such a model and the destination is a folder. Otherwise as below. */
    CKPT_FORMAT_AUTO = 0,
    CKPT_FORMAT_SAFETENSORS = 1, /* the tensors under their stored names */
    CKPT_FORMAT_TRANSFORMERS = 2,
    CKPT_FORMAT_PEFT = 3,
    /* A torch.save file, and a torch.distributed.checkpoint folder. These give CKPT_EPICKLED. */
    CKPT_FORMAT_PT = 4,
    CKPT_FORMAT_DCP = 5
} ckpt_export_format;

typedef struct ckpt_export_options {
    uint32_t struct_size;
    uint32_t flags;
    const char *const *only; /* prefixes of the tensors to export; none means all */
    size_t only_count;
    const char *strip; /* a prefix to take off the names that have it, with a following . or / */
    /* Cast F16, BF16, F32 and F64 tensors to one of these, except scalars named "*.step". */
    ckpt_dtype dtype;
    uint64_t max_shard_bytes; /* default: the files that were imported, or shards of 5 GB */
    ckpt_export_format format;
    /* Further checkpoints, of any store, which the operation keeps open. Each floating-point tensor
     * is then the mean of what they and the first would export, and the rest is the first's. Other
     * names, shapes or dtypes, and quantized weights that differ, give CKPT_EINVAL. */
    ckpt_checkpoint *const *average;
    size_t average_count;
} ckpt_export_options;

#define CKPT_EXPORT_OPTIONS_INIT CKPT_STRUCT_INIT(ckpt_export_options)

/* Writes one file if `destination` ends in ".safetensors", else a folder with the checkpoint's
 * files too. It is a path or an s3:// address. Nothing appears under its final name until it is
 * whole. With CKPT_FORMAT_AUTO, a name such as "X.pt" asks for a torch.save file, which only the
 * Python package writes: the call gives CKPT_EPICKLED. A name with the ending of any other format
 * than the one to be written, such as "X.gguf", gives CKPT_EINVAL. Report: path, bytes. */
CKPT_API int ckpt_checkpoint_export(ckpt_op **op, ckpt_checkpoint *checkpoint,
                                    const char *destination, const ckpt_export_options *options);

/* ---- Safetensors without a store ---- */

typedef struct ckpt_weights_options {
    uint32_t struct_size;
    uint32_t flags;     /* 0 */
    int64_t timeout_ms; /* for one storage call; default 10 minutes */
} ckpt_weights_options;

#define CKPT_WEIGHTS_OPTIONS_INIT CKPT_STRUCT_INIT(ckpt_weights_options)

/* Reads the headers of a safetensors file, an index or a model folder, at a path or an s3:// or
 * hf:// address. "ORG/REPO[/PATH]" means the Hub if nothing local is named ORG. Of a folder it
 * takes the weights that from_pretrained would, or failing those all, named as an import names
 * them. PyTorch's formats give CKPT_EPICKLED, and others CKPT_EUNSUPPORTED. Threads may share the
 * handle. */
CKPT_API int ckpt_weights_open(ckpt_weights **weights, const char *address,
                               const ckpt_weights_options *options);
CKPT_API void ckpt_weights_close(ckpt_weights *weights);

/* What these return lasts until the handle is closed. Entries are tensors, sorted by name; one that
 * is absent gives NULL. */
CKPT_API size_t ckpt_weights_count(const ckpt_weights *weights);
CKPT_API const ckpt_entry *ckpt_weights_entry(const ckpt_weights *weights, size_t index);
CKPT_API const ckpt_entry *ckpt_weights_find(const ckpt_weights *weights, const char *name);

/* The files' __metadata__ as one JSON object. Where they disagree on a key, the first wins. */
CKPT_API const char *ckpt_weights_metadata(const ckpt_weights *weights);

/* Checks the pieces as ckpt_load_add does, and starts filling them. Their memory must stay valid
 * until the operation ends. A Hub file of which they need three quarters is downloaded to the cache
 * and checked, as is one that the cache has already; of any other file, only their ranges are read,
 * which no checksum covers. */
CKPT_API int ckpt_weights_load(ckpt_op **op, ckpt_weights *weights, const ckpt_piece *pieces,
                               size_t count);

/* Identifies the weights in a file or folder by their bytes alone, so that neither a move nor a new
 * README changes it. A checkpoint knows a base at a path by this. Report: sha256. */
CKPT_API int ckpt_weights_digest(ckpt_op **op, const char *path);

#ifdef __cplusplus
}
#endif
#endif
