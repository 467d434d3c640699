// CPU twin of ptx_mma.cuh. A wgmma reads shared memory and writes its result when it is waited for.
#pragma once

enum Major { K_MAJOR, MN_MAJOR };

namespace emu {

constexpr int element_bytes(Operand type) { return type == E4M3 ? 1 : type == TF32 ? 4 : 2; }

// The 32 bytes of K of one row of A, or of one column of B.
struct Line {
  alignas(4) char bytes[32];

  void decode(Operand type, float* values) const {
    for (int k = 0; k < 32 / element_bytes(type); ++k)
      values[k] = type == E4M3   ? from_e4m3(bytes[k])
                  : type == TF32 ? __uint_as_float(((const u32*)bytes)[k] & 0xffffe000)
                  : type == BF16 ? from_bf16(((const u16*)bytes)[k])
                                 : from_f16(((const u16*)bytes)[k]);
  }
};

inline Line read_line(u64 descriptor, Major major, u32 index) {
  const u32 start = (descriptor & 0x3fff) << 4, mode = descriptor >> 62;
  const u32 leading = (descriptor >> 16 & 0x3fff) << 4, stride = (descriptor >> 32 & 0x3fff) << 4;
  const u32 width = mode ? 256 >> mode : 0, across = 2 * index;
  const u32 piece = major == K_MAJOR ? 16 : 2;
  Line line;
  for (u32 k = 0; k < 32 / piece; ++k) {
    u32 offset;
    if (major == K_MAJOR && width) offset = index / 8 * stride + index % 8 * width + 16 * k;
    else if (major == K_MAJOR) offset = index / 8 * stride + index % 8 * 16 + k * leading;
    else if (width)
      offset = across / width * leading + across % width + k / 8 * stride + k % 8 * width;
    else offset = across / 16 * stride + across % 16 + k / 8 * leading + k % 8 * 16;
    memcpy(line.bytes + k * piece, shared_at(swizzled(start + offset, width), piece, piece), piece);
  }
  return line;
}

struct Fragments {
  float* d;
  const u32* a;
  u32 b[2];
};

// One warp's 16 rows of a product.
struct Product {
  Operand type;
  float* d[32];
  Line a[16];

  Product(Operand type, Fragments* const* lanes) : type(type) {
    for (int l = 0; l < 32; ++l) {
      d[l] = lanes[l]->d;
      for (int i = 0; i < 4; ++i)
        memcpy(a[l / 4 + i % 2 * 8].bytes + i / 2 * 16 + l % 4 * 4, lanes[l]->a + i, 4);
    }
  }

  [[gnu::optimize("O3", "associative-math", "no-signed-zeros", "no-trapping-math")]]
  void run(const Line* b, int columns, bool accumulate) const {
    const int depth = 32 / element_bytes(type);
    float rows[16][32], column[32];
    for (int m = 0; m < 16; ++m) a[m].decode(type, rows[m]);
    for (int n = 0; n < columns; ++n) {
      b[n].decode(type, column);
      for (int m = 0; m < 16; ++m) {
        float sum = 0;
        for (int k = 0; k < depth; ++k) sum += rows[m][k] * column[k];
        float& result = d[m % 8 * 4 + n % 8 / 2][n / 8 * 4 + m / 8 * 2 + n % 2];
        result = accumulate ? result + sum : sum;
      }
    }
  }
};

// `a` is a descriptor, or 0 if that operand is in the fragments.
inline void wgmma(Operand type, Fragments mine, int columns, u64 b, Major b_major,
                  bool accumulate, u64 a = 0) {
  mine.b[0] = b, mine.b[1] = a;
  collective("wgmma", mine, [&](auto lanes) {
    for (int l = 0; l < 32; ++l)
      if (memcmp(lanes[l]->b, mine.b, sizeof mine.b)) fail("a descriptor differs between lanes");
    const u32 first_row = self->index.x / 32 % 4 * 16;
    self->warp->wgmmas.actions.push_back([=, product = Product(type, lanes)]() mutable {
      for (int m = 0; a && m < 16; ++m) product.a[m] = read_line(a, K_MAJOR, first_row + m);
      Line lines[256];
      for (int n = 0; n < columns; ++n) lines[n] = read_line(b, b_major, n);
      product.run(lines, columns, accumulate);
    });
  });
}

}  // namespace emu

template <Operand T>
void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  emu::Fragments mine{d, a, {b0, b1}};
  emu::collective("mma", mine, [](auto lanes) {
    emu::Line b[8];
    for (int l = 0; l < 32; ++l)
      for (int j = 0; j < 2; ++j) memcpy(b[l / 4].bytes + 16 * j + l % 4 * 4, lanes[l]->b + j, 4);
    emu::Product(T, lanes).run(b, 8, true);
  });
}

template <Operand T, Major B = K_MAJOR, int COUNT>
void wgmma_rs(float (&d)[COUNT], const u32 (&a)[4], u64 b, bool accumulate = true) {
  emu::wgmma(T, {d, a}, 2 * COUNT, b, B, accumulate);
}

template <Operand T, Major B = K_MAJOR, int COUNT>
void wgmma_ss(float (&d)[COUNT], u64 a, u64 b) {
  const u32 unread[4] = {};
  emu::wgmma(T, {d, unread}, 2 * COUNT, b, B, true, a);
}

inline void wgmma_fence() {}
inline void wgmma_commit() {
  int nothing;
  emu::collective("wgmma_commit", nothing, [](auto) { emu::self->warp->wgmmas.commit(); });
}
template <int PENDING>
void wgmma_wait() {
  int nothing;
  emu::collective("wgmma_wait", nothing, [](auto) { emu::self->warp->wgmmas.wait(PENDING); });
}

template <class T, int COUNT>
void pin(T (&)[COUNT]) {}
