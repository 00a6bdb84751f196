/* The Python face of the kernels: see _kernels.pyi. It takes raw addresses, which ops.py alone passes. */
#include <Python.h>

#include "kernels.h"

static const struct version *const versions[] = {
#ifdef __x86_64__
    &avx512_bf16, &avx512, &avx2,
#endif
    &plain, &plain_bf16, NULL,
};

typedef struct {
    PyObject_HEAD
    const struct version *version;
    struct threads *threads;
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

static PyObject *kernels_linear(Kernels *self, PyObject *arguments) {
    struct linear l;
    int add, done;
    if (!PyArg_ParseTuple(arguments, "iiiO&O&fO&O&O&O&pO&", &l.rows, &l.inputs, &l.outputs, ADDRESS(l.x),
                          ADDRESS(l.norm), &l.epsilon, ADDRESS(l.matrix.weight), ADDRESS(l.matrix.bias),
                          ADDRESS(l.gate.weight), ADDRESS(l.gate.bias), &add, ADDRESS(l.out)))
        return NULL;
    l.add = add;
    Py_BEGIN_ALLOW_THREADS
    done = self->version->linear(self->threads, &l);
    Py_END_ALLOW_THREADS
    return done ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *kernels_store_kv(Kernels *self, PyObject *arguments) {
    struct store_kv s;
    if (!PyArg_ParseTuple(arguments, "O&O&O&O&O&O&fO&", to_paging, &s.paging, ADDRESS(s.paging.keys),
                          ADDRESS(s.paging.values), ADDRESS(s.qkv), ADDRESS(s.rotation), ADDRESS(s.head_norms),
                          &s.epsilon, ADDRESS(s.queries)))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    store_kv(self->threads, &s);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *kernels_attend(Kernels *self, PyObject *arguments) {
    struct attention a;
    int done;
    if (!PyArg_ParseTuple(arguments, "O&O&O&O&O&", to_paging, &a.paging, ADDRESS(a.paging.keys),
                          ADDRESS(a.paging.values), ADDRESS(a.queries), ADDRESS(a.out)))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    done = self->version->attend(self->threads, &a);
    Py_END_ALLOW_THREADS
    return done ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *kernels_embed(Kernels *self, PyObject *arguments) {
    const bfloat16 *table;
    const int32_t *ids;
    float *out;
    int outputs, inputs, rows;
    if (!PyArg_ParseTuple(arguments, "O&iiO&iO&", ADDRESS(table), &outputs, &inputs, ADDRESS(ids), &rows, ADDRESS(out)))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    embed(table, outputs, inputs, ids, rows, out);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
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
        {"store_kv", (PyCFunction)kernels_store_kv, METH_VARARGS},
        {"attend", (PyCFunction)kernels_attend, METH_VARARGS},
        {"embed", (PyCFunction)kernels_embed, METH_VARARGS},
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

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "_kernels",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){{"runnable_versions", runnable_versions, METH_NOARGS}, {NULL}},
};

PyMODINIT_FUNC PyInit__kernels(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddType(module, &kernels_type) < 0) Py_CLEAR(module);
    return module;
}
