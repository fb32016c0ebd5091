// `wgmma` for more than 64 columns. NVRTC reads one source at a time, and these would add a fifth to each. Include this
// before any header that calls them.
#pragma once
#include "ptx_hopper.cuh"

// clang-format off
#define NAMES_80 NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_96 NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_112 NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define NAMES_128 NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_144 NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define NAMES_160 NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define NAMES_176 NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define NAMES_192 NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_208 NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define NAMES_224 NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define NAMES_240 NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define NAMES_256 NAMES_240 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define SUMS_80(r) SUMS_64(r), SUMS(r, 32)
#define SUMS_96(r) SUMS_80(r), SUMS(r, 40)
#define SUMS_112(r) SUMS_96(r), SUMS(r, 48)
#define SUMS_128(r) SUMS_112(r), SUMS(r, 56)
#define SUMS_144(r) SUMS_128(r), SUMS(r, 64)
#define SUMS_160(r) SUMS_144(r), SUMS(r, 72)
#define SUMS_176(r) SUMS_160(r), SUMS(r, 80)
#define SUMS_192(r) SUMS_176(r), SUMS(r, 88)
#define SUMS_208(r) SUMS_192(r), SUMS(r, 96)
#define SUMS_224(r) SUMS_208(r), SUMS(r, 104)
#define SUMS_240(r) SUMS_224(r), SUMS(r, 112)
#define SUMS_256(r) SUMS_240(r), SUMS(r, 120)
WGMMA(80, 40, 41, 42, 43, 44, 45, 46, 47)
WGMMA(96, 48, 49, 50, 51, 52, 53, 54, 55)
WGMMA(112, 56, 57, 58, 59, 60, 61, 62, 63)
WGMMA(128, 64, 65, 66, 67, 68, 69, 70, 71)
WGMMA(144, 72, 73, 74, 75, 76, 77, 78, 79)
WGMMA(160, 80, 81, 82, 83, 84, 85, 86, 87)
WGMMA(176, 88, 89, 90, 91, 92, 93, 94, 95)
WGMMA(192, 96, 97, 98, 99, 100, 101, 102, 103)
WGMMA(208, 104, 105, 106, 107, 108, 109, 110, 111)
WGMMA(224, 112, 113, 114, 115, 116, 117, 118, 119)
WGMMA(240, 120, 121, 122, 123, 124, 125, 126, 127)
WGMMA(256, 128, 129, 130, 131, 132, 133, 134, 135)
// clang-format on
