// Triangular solves and Cholesky's factorisation. Both work on panels: a few columns of all rows,
// copied side by side. A tile of a panel's rows stays in registers while it loses its multiples of
// the rows above.

#include <cmath>
#include <cstring>

#include "routines/parts.h"

namespace tremula {
namespace {

/// A stack of triangular matrices, and as many right sides.
struct Systems {
  int64_t count;
  int64_t rows;
  int64_t columns;  // of a right side
  bool is_upper;
};

constexpr int64_t kPanelBytes = 128;  // of a row, with the widest vectors

// All is inlined into one function for each vector width. The build lets it fuse products into
// sums.
template <class Real, int VectorBytes>
class Panels {
 public:
  /// Works on the parts from `begin` to `end`. A part is `kPanelBytes` of one right side's rows.
  [[gnu::always_inline]] static void solve(const Systems& systems, const Real* a, const Real* b,
                                           Real* x, Real* panel, int64_t begin, int64_t end) {
    const auto [count, rows, columns, is_upper] = systems;
    constexpr int64_t kPart = kPanelBytes / sizeof(Real);
    const int64_t parts_each = (columns + kPart - 1) / kPart;
    // An upper triangle is a lower one from its last element backwards.
    const int64_t step = is_upper ? -1 : 1;
    for (int64_t part = begin; part < end; ++part) {
      const int64_t system = part / parts_each;
      const Real* corner = a + system * rows * rows + (is_upper ? rows * rows - 1 : 0);
      const int64_t first_row = (system * rows + (is_upper ? rows - 1 : 0)) * columns;
      const int64_t first = part % parts_each * kPart;
      for (int64_t j = first; j < std::min(first + kPart, columns); j += kWidth) {
        const int64_t width = std::min(kWidth, columns - j);
        pack(b + first_row + j, step * columns, rows, width, panel);
        int64_t i = 0;
        for (; i + kRows <= rows; i += kRows)
          substitute<kRows>(corner + step * i * rows, step * rows, step, panel, i);
        for (; i < rows; ++i) substitute<1>(corner + step * i * rows, 0, step, panel, i);
        unpack(panel, rows, width, x + first_row + j, step * columns);
      }
    }
  }

  /// Each panel of `u` solves a system with the transpose of the panels before it.
  [[gnu::always_inline]] static void factor(const Real* a, Real* u, int64_t rows, Real* panels) {
    const int64_t apart = rows * kWidth;
    int64_t failed = rows;
    Real failed_pivot = 0;
    for (int64_t j = 0; j < rows; j += kWidth) {
      const int64_t width = std::min(kWidth, rows - j);
      Real* panel = panels + j / kWidth * apart;
      pack(a + j, rows, j + width, width, panel);
      for (int64_t i = 0; i < j; i += kRows)
        substitute<kRows>(panels + i / kWidth * apart + i % kWidth, 1, kWidth, panel, i);
      for (int64_t i = j, tile = j; i < j + width; ++i) {
        if (i % kRows == 0 && i + kRows <= j + width) {
          tile = i;
          subtract<kRows>(panel + i - j, panel, 0, i, i);
        }
        const bool is_in_tile = i < tile + kRows && tile + kRows <= j + width;
        subtract<1>(panel + i - j, panel, is_in_tile ? tile : 0, i, i);
        Real* row = panel + i * kWidth;
        const Real pivot = row[i - j];
        if (!(pivot > 0) && i < failed) {
          failed = i;
          failed_pivot = pivot;
        }
        const Real root = std::sqrt(std::abs(pivot));
        for (int v = 0; v < kVectors; ++v) vectors(row)[v] *= 1 / root;
        row[i - j] = root;
      }
      unpack(panel, j + width, width, u + j, rows);
    }
    std::copy(a + failed * rows, a + rows * rows, u + failed * rows);
    if (failed < rows) u[failed * rows + failed] = failed_pivot;
    for (int64_t i = 1; i < rows; ++i) std::fill_n(u + i * rows, i, 0);
  }

 private:
  using Vector [[gnu::vector_size(VectorBytes), gnu::aligned(sizeof(Real)), gnu::may_alias]] = Real;
  static constexpr int kVectors = 2;
  static constexpr int64_t kWidth = int64_t{kVectors} * VectorBytes / sizeof(Real);
  static constexpr int kRows = VectorBytes == 64 ? 8 : 4;  // half of the registers

  template <int Rows>
  struct Tile {
    Vector rows[Rows][kVectors];
  };

  [[gnu::always_inline]] static Vector* vectors(Real* row) {
    return reinterpret_cast<Vector*>(row);
  }

  [[gnu::always_inline]] static void pack(const Real* from, int64_t stride, int64_t rows,
                                          int64_t width, Real* panel) {
    if (width == kWidth) {
      for (int64_t i = 0; i < rows; ++i)
        std::memcpy(panel + i * kWidth, from + i * stride, kWidth * sizeof(Real));
      return;
    }
    std::fill_n(panel, rows * kWidth, 0);
    for (int64_t j = 0; j < width; ++j) {
      for (int64_t i = 0; i < rows; ++i) panel[i * kWidth + j] = from[i * stride + j];
    }
  }

  [[gnu::always_inline]] static void unpack(const Real* panel, int64_t rows, int64_t width,
                                            Real* to, int64_t stride) {
    if (width == kWidth) {
      for (int64_t i = 0; i < rows; ++i)
        std::memcpy(to + i * stride, panel + i * kWidth, kWidth * sizeof(Real));
      return;
    }
    for (int64_t j = 0; j < width; ++j) {
      for (int64_t i = 0; i < rows; ++i) to[i * stride + j] = panel[i * kWidth + j];
    }
  }

  /// The panel's rows from `first` on, less the multiples of its rows from `begin` to `end`. Row
  /// `first + r` takes row `k` times `factors[r * row_step + k * step]`.
  template <int Rows>
  [[gnu::always_inline]] static void reduce(Tile<Rows>& tile, const Real* factors, int64_t row_step,
                                            int64_t step, Real* panel, int64_t begin, int64_t end,
                                            int64_t first) {
#pragma GCC unroll 16
    for (int n = 0; n < Rows * kVectors; ++n)
      tile.rows[n / kVectors][n % kVectors] = vectors(panel + first * kWidth)[n];
    for (int64_t k = begin; k < end; ++k) {
#pragma GCC unroll 16
      for (int n = 0; n < Rows * kVectors; ++n) {
        tile.rows[n / kVectors][n % kVectors] -=
            factors[n / kVectors * row_step + k * step] * vectors(panel + k * kWidth)[n % kVectors];
      }
    }
  }

  /// With factors that are columns of the panel itself.
  template <int Rows>
  [[gnu::always_inline]] static void subtract(const Real* factors, Real* panel, int64_t begin,
                                              int64_t end, int64_t first) {
    Tile<Rows> tile;
    reduce(tile, factors, 1, kWidth, panel, begin, end, first);
#pragma GCC unroll 16
    for (int n = 0; n < Rows * kVectors; ++n)
      vectors(panel + first * kWidth)[n] = tile.rows[n / kVectors][n % kVectors];
  }

  /// Solves for the rows from `first` on, where those above are solved.
  template <int Rows>
  [[gnu::always_inline]] static void substitute(const Real* factors, int64_t row_step, int64_t step,
                                                Real* panel, int64_t first) {
    Tile<Rows> tile;
    reduce(tile, factors, row_step, step, panel, 0, first, first);
    factors += first * step;
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      const Real inverse = 1 / factors[r * row_step + r * step];
#pragma GCC unroll 2
      for (int v = 0; v < kVectors; ++v) {
#pragma GCC unroll 8
        for (int k = 0; k < r; ++k)
          tile.rows[r][v] -= factors[r * row_step + k * step] * tile.rows[k][v];
        vectors(panel + (first + r) * kWidth)[v] = tile.rows[r][v] *= inverse;
      }
    }
  }
};

/// One thread's work. Without right sides, it factors the matrices from `begin` to `end`.
template <class Real>
struct TriangularWork {
  Systems systems;
  const Real* a;
  const Real* b;
  Real* result;
  Real* scratch;
  int64_t begin;
  int64_t end;

  template <int VectorBytes>
  [[gnu::always_inline]] void with_vectors() const {
    using Method = Panels<Real, VectorBytes>;
    if (b) return Method::solve(systems, a, b, result, scratch, begin, end);
    const int64_t size = systems.rows * systems.rows;
    for (int64_t n = begin; n < end; ++n)
      Method::factor(a + n * size, result + n * size, systems.rows, scratch);
  }

#if defined(__x86_64__)
  [[gnu::target("avx512f,fma")]] void with_avx512() const { with_vectors<64>(); }
  [[gnu::target("avx2,fma")]] void with_avx2() const { with_vectors<32>(); }
#endif

  void run() const {
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f")) return with_avx512();
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return with_avx2();
#endif
    with_vectors<16>();
  }
};

template <class Real>
Routine triangular_routine_of(const Node& node, int threads) {
  const int64_t rows = node.shape()[node.rank() - 2];
  const int64_t columns = node.shape().back();
  const Systems systems{node.type.elements() / (rows * columns), rows, columns,
                        node.attrs.descending != 0};
  const bool solves = node.op == Op::SolveTriangular;
  const int64_t panels = (columns * size_of(node.dtype()) + kPanelBytes - 1) / kPanelBytes;
  const int64_t parts = systems.count * (solves ? panels : 1);
  const int64_t cycles = systems.count * panels * rows * (rows / 2 + 20);
  const int shares = shares_for(cycles, parts, threads);
  const int64_t room = (solves ? 1 : panels) * rows * kPanelBytes;
  auto run = [=](std::span<void* const> buffers, int share) {
    auto reals = [&](size_t k) { return static_cast<Real*>(buffers[k]); };
    const size_t last = buffers.size() - 1;
    TriangularWork<Real>{systems,
                         reals(0),
                         solves ? reals(1) : nullptr,
                         reals(last - 1),
                         reals(last) + share * room / sizeof(Real),
                         share_start(parts, shares, share),
                         share_start(parts, shares, share + 1)}
        .run();
  };
  return {run, shares, shares * room};
}

}  // namespace

Routine triangular_routine(const Node& node, int threads) {
  return node.dtype() == DType::F32 ? triangular_routine_of<float>(node, threads)
                                    : triangular_routine_of<double>(node, threads);
}

}  // namespace tremula
