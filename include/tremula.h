/* Runs and trains a model that Tremula has exported, with no Python.
 *
 * Tensors are DLPack's: on the CPU, dense and row-major, with exactly the type and shape that
 * tremula_describe gives, but for an input's varying axes. The caller owns them, and the library
 * keeps no pointer to them. Threads may share a model, and then take turns. */

#ifndef TREMULA_H
#define TREMULA_H

#include <dlpack/dlpack.h>
#include <stddef.h>

#define TREMULA_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-use-using, performance-enum-size): this is C. */

typedef struct tremula_model tremula_model;

typedef enum {
  TREMULA_OK = 0,
  TREMULA_USER_ERROR = 1, /* a file, an argument or the data is at fault */
  TREMULA_OUT_OF_MEMORY = 2,
  TREMULA_INTERNAL_ERROR = 3 /* a bug in Tremula */
} tremula_status;

typedef enum { TREMULA_INPUTS = 0, TREMULA_OUTPUTS = 1, TREMULA_VARIABLES = 2 } tremula_list;

typedef struct {
  const char* name;
  DLDataType dtype;
  int ndim;
  const int64_t* shape; /* a varying axis has its largest extent here */
} tremula_info;

/* An axis varies if min < max. Inputs' axes with the same name must have the same extent. */
typedef struct {
  const char* name; /* of an input's varying axis, such as "batch" or "batch + 1"; else empty */
  int64_t min;
  int64_t max;
} tremula_axis;

/* NOLINTEND(modernize-use-using, performance-enum-size) */

/* The cause of this thread's last failure. It is valid until the next one. */
TREMULA_API const char* tremula_last_error(void);

/* Reads the export and compiles it for this machine. After a failure, *model is null. */
TREMULA_API tremula_status tremula_load(const char* path, tremula_model** model);
/* Null is allowed. */
TREMULA_API void tremula_free(tremula_model* model);

/* The descriptions are valid until the model is freed. */
TREMULA_API tremula_status tremula_describe(const tremula_model* model, tremula_list list,
                                            const tremula_info** infos, size_t* count);
/* Of the tensor at `index` in that list. */
TREMULA_API tremula_status tremula_describe_axis(const tremula_model* model, tremula_list list,
                                                 size_t index, int axis, tremula_axis* described);

/* Makes one call. An output must not overlap another tensor. After a failure, the variables are as
 * the last finished update left them. It refuses a model whose outputs' shapes vary. */
TREMULA_API tremula_status tremula_run(tremula_model* model, const DLTensor* inputs,
                                       size_t input_count, const DLTensor* outputs,
                                       size_t output_count);
/* As tremula_run, for any model. Each output is given with its described shape, and so has room for
 * any result. The call writes the result's shape to the `ndim` elements of output_shapes[i], and
 * the result, dense and row-major in that shape, to the start of the output. It may write to the
 * rest. */
TREMULA_API tremula_status tremula_run_varying(tremula_model* model, const DLTensor* inputs,
                                               size_t input_count, const DLTensor* outputs,
                                               size_t output_count, int64_t* const* output_shapes);

/* These copy a variable to the tensor, and from it. */
TREMULA_API tremula_status tremula_read(const tremula_model* model, const char* name,
                                        const DLTensor* tensor);
TREMULA_API tremula_status tremula_write(tremula_model* model, const char* name,
                                         const DLTensor* tensor);

/* Writes an export with the current variables. After a failure, an older file is unchanged. */
TREMULA_API tremula_status tremula_save(const tremula_model* model, const char* path);

#ifdef __cplusplus
}
#endif

#endif
