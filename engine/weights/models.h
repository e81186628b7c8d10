/* What a save says about the models in it: their configs, the names that their weights have on
 * disk, and what it left to its base. docs/format.md gives the encoding. */
#ifndef ENGINE_WEIGHTS_MODELS_H
#define ENGINE_WEIGHTS_MODELS_H

#include "base/map.h"
#include "engine/store/op.h"

#include <jansson.h>

#define NOTES_PREFIX "chunkpoint/models/"

/* A tensor of a module that the checkpoint does not hold. */
struct frozen_tensor {
    ckpt_entry entry;   /* as it would have been saved */
    size_t module_size; /* of the module's prefix, in its name */
    json_t *tied;       /* its other names in the module, or NULL */
    /* Where the save found it, or JSON's false if only the job can make it. NULL if it is not
     * known, as in format 1. */
    json_t *base;
    bool has_checksum;
};

/* Zero is empty. */
struct model_notes {
    json_t *root;
    VEC(struct frozen_tensor) frozen;
    struct map frozen_by_name;
    struct arena arena;
};

/* The model that an export is of. Without a `node`, it is of the tensors as they are stored. */
struct model_view {
    const char *prefix;
    json_t *node;
    bool is_adapter;
    json_t *base; /* the model that the adapters are on, if that is exported with them */
};

/* Merges the ranks' notes. Free them after a failure too. */
int notes_read(struct model_notes *notes, ckpt_checkpoint *checkpoint, ckpt_op *op);
/* The same from JSON text, with every frozen tensor that it lists. */
int notes_parse(struct model_notes *notes, const char *text);
/* The same from a tree, which it takes, in place of what the notes had. NULL is a failure. */
int notes_replace(struct model_notes *notes, json_t *root);
const struct frozen_tensor *notes_find_frozen(const struct model_notes *notes, const char *name);

/* A tensor that the notes name, be it frozen or held. */
int notes_find_tensor(const ckpt_entry **entry, const struct model_notes *notes,
                      ckpt_checkpoint *checkpoint, const char *name);

/* Reads a JSON array into the entry's shape, and checks the entry. */
int notes_read_shape(ckpt_entry *entry, struct arena *arena, const json_t *shape);

/* Finds the model that the options ask for, if any. */
int notes_choose(struct model_view *view, const struct model_notes *notes, ckpt_store *store,
                 const ckpt_export_options *options, bool is_folder);
void notes_free(struct model_notes *notes);

/* The failure for notes that are not as a save writes them. */
#define fail_notes(what) fail(CKPT_ECORRUPT, "the description of its models has a bad %s", what)

#endif
