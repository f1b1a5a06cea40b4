from mapreg._linalg.descent cimport Descent


cdef class FaceSearch(Descent):
    cdef readonly double damping
    cdef readonly double least_pivot  # the share of a curvature that the others of the face leave
    cdef const double[:, ::1] matrix
    cdef double[::1, :] factor  # lower triangular, in its first `count` rows and columns
    cdef int count, stride
    cdef bint owns_matrix, damps_all
    cdef Py_ssize_t[::1] order  # the coefficients of the factor
    cdef Py_ssize_t[::1] swept
    cdef unsigned char[::1] member
    cdef double[::1] factored_ridge, slopes, step, saved
    cdef double[:, ::1] ranking

    cdef void add_square(self, const double[::1] vector, double weight) noexcept nogil
    cdef bint is_free(self, Py_ssize_t j) noexcept nogil
    cdef double curvature(self, Py_ssize_t j) noexcept nogil
    cdef double face_slope(self, Py_ssize_t j) noexcept nogil
    cdef Py_ssize_t n_active(self) noexcept nogil
    cdef Py_ssize_t choose(self, Py_ssize_t batch) noexcept nogil
    cdef double cover(self) except? -1 nogil
    cdef Py_ssize_t rank_new(self) noexcept nogil
    cdef void forget(self) noexcept nogil
    cdef int factorise(self, int wanted) noexcept nogil
    cdef double pivot(self, Py_ssize_t k) noexcept nogil
    cdef void substitute(self, char *way, double[::1] vector) noexcept nogil
    cdef double border(self, Py_ssize_t j) noexcept nogil
    cdef void append(self, double pivot) noexcept nogil
    cdef bint admit(self, Py_ssize_t j, double *gain) noexcept nogil
    cdef void drop(self, Py_ssize_t place) noexcept nogil
    cdef (double, Py_ssize_t) room(self, Py_ssize_t count, double length) noexcept nogil
    cdef double along(self, Py_ssize_t k, double length, Py_ssize_t first) noexcept nogil
    cdef double solve(self) except? -1 nogil
