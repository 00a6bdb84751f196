/* The Python face of the kernels: see _kernels.pyi. It takes raw addresses, which ops.py alone passes. */
#include <Python.h>

#include "kernels.h"

static const struct version *const versions[] = {
#ifdef __x86_64__
    &avx512_bf16, &avx512_vnni, &avx512, &avx2,
#endif
    &plain, &plain_bf16, NULL,
};

struct call {
    enum { EMBED, LINEAR, MIXTURE, ADD_NORMED, TOWER_LINEAR, LAYER_NORM, STORE_KV, ATTEND, SAMPLE, CALLBACK } kind;
    union {
        struct embedding embedding;
        struct linear linear;
        struct mixture mixture;
        struct normed_sum sum;
        struct layer_norm norm;
        struct store_kv store;
        struct attention attention;
        struct sampling sampling;
        PyObject *callback; /* borrowed, as the tensors are */
    };
};

typedef struct {
    PyObject_HEAD
    const struct version *version;
    struct threads *threads;
    struct call *queue;
    size_t queued, capacity;
} Kernels;

static int to_address(PyObject *number, void *field) {
    void *address = PyLong_AsVoidPtr(number);
    memcpy(field, &address, sizeof address);
    return address || !PyErr_Occurred();
}

#define ADDRESS(field) to_address, &(field)

static int to_paging(PyObject *tuple, void *field) {
    struct paging *p = field;
    return PyArg_ParseTuple(tuple, "iiiiiiO&O&O&", &p->query_heads, &p->kv_heads, &p->head_dim, &p->block_size,
                            &p->sequences, &p->table_width, ADDRESS(p->positions), ADDRESS(p->starts),
                            ADDRESS(p->block_tables));
}

static int to_quantization(PyObject *tuple, void *field) {
    struct quantization *q = field;
    return PyArg_ParseTuple(tuple, "iiiO&", &q->bits, &q->group, &q->columns, ADDRESS(q->order));
}

static int to_weights(PyObject *tuple, void *field) {
    struct linear *l = field;
    int gelu;
    if (!PyArg_ParseTuple(tuple, "iiO&fO&O&O&O&O&i", &l->inputs, &l->outputs, ADDRESS(l->norm), &l->epsilon,
                          ADDRESS(l->matrix.weight), ADDRESS(l->matrix.bias), ADDRESS(l->gate.weight),
                          ADDRESS(l->gate.bias), to_quantization, &l->quantization, &gelu))
        return false;
    l->gelu = gelu;
    return true;
}

static PyObject *enqueue(Kernels *self, struct call call) {
    if (self->queued == self->capacity) {
        size_t capacity = 2 * self->capacity + 64;
        struct call *queue = PyMem_Realloc(self->queue, capacity * sizeof call);
        if (!queue) return PyErr_NoMemory();
        self->queue = queue;
        self->capacity = capacity;
    }
    self->queue[self->queued++] = call;
    Py_RETURN_NONE;
}

static PyObject *kernels_embed(Kernels *self, PyObject *arguments) {
    struct embedding e;
    if (!PyArg_ParseTuple(arguments, "iiiO&O&O&fO&", &e.rows, &e.inputs, &e.outputs, ADDRESS(e.ids), ADDRESS(e.table),
                          to_quantization, &e.quantization, &e.scale, ADDRESS(e.out)))
        return NULL;
    return enqueue(self, (struct call){EMBED, .embedding = e});
}

static PyObject *enqueue_linear(Kernels *self, PyObject *arguments, struct call call) {
    struct linear *l = &call.linear;
    int add;
    if (!PyArg_ParseTuple(arguments, "iO&O&pO&", &l->rows, ADDRESS(l->x), to_weights, l, &add, ADDRESS(l->out)))
        return NULL;
    l->add = add;
    return enqueue(self, call);
}

static PyObject *kernels_linear(Kernels *self, PyObject *arguments) {
    return enqueue_linear(self, arguments, (struct call){LINEAR, .linear = {0}});
}

static PyObject *kernels_tower_linear(Kernels *self, PyObject *arguments) {
    return enqueue_linear(self, arguments, (struct call){TOWER_LINEAR, .linear = {0}});
}

static PyObject *kernels_mix_experts(Kernels *self, PyObject *arguments) {
    struct mixture m = {0};
    struct routing *r = &m.routing;
    Py_ssize_t inner_bytes, outer_bytes;
    int add;
    if (!PyArg_ParseTuple(arguments, "iO&(iiO&O&f)O&nO&nO&pO&", &r->rows, ADDRESS(r->x), &r->experts, &r->chosen,
                          ADDRESS(r->router), ADDRESS(r->choice_bias), &r->least_sum, to_weights, &m.inner,
                          &inner_bytes, to_weights, &m.outer, &outer_bytes, ADDRESS(m.workspace), &add, ADDRESS(m.out)))
        return NULL;
    r->width = m.inner.inputs;
    r->norm = m.inner.norm;
    r->epsilon = m.inner.epsilon;
    m.inner_bytes = inner_bytes;
    m.outer_bytes = outer_bytes;
    m.add = add;
    return enqueue(self, (struct call){MIXTURE, .mixture = m});
}

static PyObject *kernels_add_normed(Kernels *self, PyObject *arguments) {
    struct normed_sum s;
    if (!PyArg_ParseTuple(arguments, "iiO&O&fO&", &s.rows, &s.width, ADDRESS(s.x), ADDRESS(s.norm), &s.epsilon,
                          ADDRESS(s.target)))
        return NULL;
    return enqueue(self, (struct call){ADD_NORMED, .sum = s});
}

static PyObject *kernels_layer_norm(Kernels *self, PyObject *arguments) {
    struct layer_norm n;
    if (!PyArg_ParseTuple(arguments, "iiO&O&O&fO&", &n.rows, &n.width, ADDRESS(n.x), ADDRESS(n.weight), ADDRESS(n.bias),
                          &n.epsilon, ADDRESS(n.out)))
        return NULL;
    return enqueue(self, (struct call){LAYER_NORM, .norm = n});
}

static PyObject *kernels_store_kv(Kernels *self, PyObject *arguments) {
    struct store_kv s;
    if (!PyArg_ParseTuple(arguments, "O&O&O&O&O&O&fO&", to_paging, &s.paging, ADDRESS(s.paging.keys),
                          ADDRESS(s.paging.values), ADDRESS(s.qkv), ADDRESS(s.rotation), ADDRESS(s.head_norms),
                          &s.epsilon, ADDRESS(s.queries)))
        return NULL;
    return enqueue(self, (struct call){STORE_KV, .store = s});
}

static PyObject *kernels_attend(Kernels *self, PyObject *arguments) {
    struct attention a;
    if (!PyArg_ParseTuple(arguments, "O&iO&O&O&O&", to_paging, &a.paging, &a.window, ADDRESS(a.paging.keys),
                          ADDRESS(a.paging.values), ADDRESS(a.queries), ADDRESS(a.out)))
        return NULL;
    return enqueue(self, (struct call){ATTEND, .attention = a});
}

static PyObject *kernels_sample(Kernels *self, PyObject *arguments) {
    struct sampling s;
    if (!PyArg_ParseTuple(arguments, "iiO&O&O&nO&nO&O&O&O&n", &s.rows, &s.vocabulary, ADDRESS(s.logits),
                          ADDRESS(s.draws), ADDRESS(s.edits), &s.edit_count, ADDRESS(s.masks), &s.mask_bytes,
                          ADDRESS(s.ids), ADDRESS(s.logprobs), ADDRESS(s.top_ids), ADDRESS(s.top_logprobs),
                          &s.top_width))
        return NULL;
    return enqueue(self, (struct call){SAMPLE, .sampling = s});
}

static PyObject *kernels_call(Kernels *self, PyObject *callback) {
    return enqueue(self, (struct call){CALLBACK, .callback = callback});
}

/* Runs without the GIL. Returns false with an exception set. */
static bool run_call(Kernels *self, const struct call *call, PyThreadState *python) {
    switch (call->kind) {
        case EMBED: embed(&call->embedding); return true;
        case LAYER_NORM: layer_norm(self->threads, &call->norm); return true;
        case STORE_KV: store_kv(self->threads, &call->store); return true;
        case ADD_NORMED: add_normed(self->threads, &call->sum); return true;
        case LINEAR: if (kernel_for(self->version, &call->linear)(self->threads, &call->linear, 1)) return true; break;
        case MIXTURE: if (mix_experts(self->version, self->threads, &call->mixture)) return true; break;
        case TOWER_LINEAR: if (self->version->tower_linear(self->threads, &call->linear)) return true; break;
        case ATTEND: if (self->version->attend(self->threads, &call->attention)) return true; break;
        case SAMPLE: if (self->version->sample(self->threads, &call->sampling)) return true; break;
        case CALLBACK: break;
    }
    PyEval_RestoreThread(python);
    PyObject *result = call->kind == CALLBACK ? PyObject_CallNoArgs(call->callback) : PyErr_NoMemory();
    Py_XDECREF(result);
    PyEval_SaveThread();
    return result != NULL;
}

static PyObject *kernels_take(Kernels *self, PyObject *unused) {
    size_t queued = self->queued;
    self->queued = 0;
    return PyBytes_FromStringAndSize((const char *)self->queue, queued * sizeof(struct call));
}

static PyObject *kernels_run(Kernels *self, PyObject *taken) {
    char *calls;
    Py_ssize_t bytes;
    if (PyBytes_AsStringAndSize(taken, &calls, &bytes) < 0) return NULL;
    bool succeeded = true;
    PyThreadState *python = PyEval_SaveThread();
    for (size_t i = 0; succeeded && i < bytes / sizeof(struct call); i++)
        succeeded = run_call(self, (const struct call *)calls + i, python);
    PyEval_RestoreThread(python);
    return succeeded ? Py_NewRef(Py_None) : NULL;
}

static PyObject *kernels_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    const char *name;
    int thread_count;
    if (!PyArg_ParseTuple(arguments, "si", &name, &thread_count)) return NULL;
    const struct version *const *version = versions;
    while (*version && strcmp((*version)->name, name)) version++;
    if (!*version || !(*version)->runs_here() || thread_count < 1)
        return PyErr_Format(PyExc_ValueError, "cannot run the %s kernels on %d threads", name, thread_count);

    Kernels *self = (Kernels *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->version = *version;
    self->threads = threads_start(thread_count);
    if (!self->threads) {
        PyErr_SetFromErrno(PyExc_OSError);
        Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static void kernels_free(Kernels *self) {
    if (self->threads) threads_stop(self->threads);
    PyMem_Free(self->queue);
    Py_TYPE(self)->tp_free(self);
}

static PyTypeObject kernels_type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "worker.ops.native._kernels.Kernels",
    .tp_basicsize = sizeof(Kernels),
    .tp_new = kernels_new,
    .tp_dealloc = (destructor)kernels_free,
    .tp_methods = (PyMethodDef[]){
        {"linear", (PyCFunction)kernels_linear, METH_VARARGS},
        {"mix_experts", (PyCFunction)kernels_mix_experts, METH_VARARGS},
        {"add_normed", (PyCFunction)kernels_add_normed, METH_VARARGS},
        {"tower_linear", (PyCFunction)kernels_tower_linear, METH_VARARGS},
        {"layer_norm", (PyCFunction)kernels_layer_norm, METH_VARARGS},
        {"store_kv", (PyCFunction)kernels_store_kv, METH_VARARGS},
        {"attend", (PyCFunction)kernels_attend, METH_VARARGS},
        {"embed", (PyCFunction)kernels_embed, METH_VARARGS},
        {"sample", (PyCFunction)kernels_sample, METH_VARARGS},
        {"call", (PyCFunction)kernels_call, METH_O},
        {"take", (PyCFunction)kernels_take, METH_NOARGS},
        {"run", (PyCFunction)kernels_run, METH_O},
        {NULL},
    },
};

static PyObject *runnable_versions(PyObject *module, PyObject *unused) {
    PyObject *names = PyList_New(0);
    for (const struct version *const *version = versions; names && *version; version++) {
        if (!(*version)->runs_here()) continue;
        PyObject *name = PyUnicode_FromString((*version)->name);
        if (!name || PyList_Append(names, name) < 0) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyObject *workspace_bytes(PyObject *module, PyObject *arguments) {
    int rows, width, inner_width, experts, chosen;
    if (!PyArg_ParseTuple(arguments, "iiiii", &rows, &width, &inner_width, &experts, &chosen)) return NULL;
    return PyLong_FromSize_t(mixture_bytes(rows, width, inner_width, experts, chosen));
}

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "_kernels",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){
        {"runnable_versions", runnable_versions, METH_NOARGS},
        {"mixture_bytes", workspace_bytes, METH_VARARGS},
        {NULL},
    },
};

PyMODINIT_FUNC PyInit__kernels(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddType(module, &kernels_type) < 0) Py_CLEAR(module);
    return module;
}
