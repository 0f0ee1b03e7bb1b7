// The one description of cuBLASLt's epilogues. It needs no CUDA header, so CPU code reads it too.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace ltmatmul::lt {

// The values are those of cublasLtEpilogue_t.
enum class Epilogue : int64_t {
  kNone = 1,
  kRelu = 2,
  kBias = 4,
  kReluBias = 6,
  kGelu = 32,
  kGeluBias = 36,
  kReluAux = 130,
  kReluAuxBias = 134,
  kDrelu = 136,
  kDreluBgrad = 152,
  kGeluAux = 160,
  kGeluAuxBias = 164,
  kDgelu = 192,
  kDgeluBgrad = 208,
  kBgradA = 256,
  kBgradB = 512,
};

enum class Function : uint8_t { kIdentity, kRelu, kGeluTanh };

// An epilogue that reads aux applies its function's derivative, and not the function.
enum class Aux : uint8_t { kUnused, kWritten, kRead };

// What the vector behind the bias pointer holds.
enum class Vector : uint8_t { kUnused, kBias, kSumOfOutput, kSumOfA, kSumOfB };

struct EpilogueInfo {
  Epilogue epilogue;
  std::string_view name;
  Function function;
  Aux aux;
  Vector vector;

  [[nodiscard]] constexpr bool adds_bias() const { return vector == Vector::kBias; }
  [[nodiscard]] constexpr bool writes_sum() const {
    return vector != Vector::kUnused && !adds_bias();
  }
  [[nodiscard]] constexpr bool is_forward() const { return aux != Aux::kRead && !writes_sum(); }
  [[nodiscard]] constexpr bool has_mask() const {
    return function == Function::kRelu && aux != Aux::kUnused;
  }
};

inline constexpr std::array<EpilogueInfo, 16> kEpilogues{{
    {Epilogue::kNone, "none", Function::kIdentity, Aux::kUnused, Vector::kUnused},
    {Epilogue::kBias, "bias", Function::kIdentity, Aux::kUnused, Vector::kBias},
    {Epilogue::kRelu, "relu", Function::kRelu, Aux::kUnused, Vector::kUnused},
    {Epilogue::kReluBias, "relu_bias", Function::kRelu, Aux::kUnused, Vector::kBias},
    {Epilogue::kReluAux, "relu_aux", Function::kRelu, Aux::kWritten, Vector::kUnused},
    {Epilogue::kReluAuxBias, "relu_aux_bias", Function::kRelu, Aux::kWritten, Vector::kBias},
    {Epilogue::kGelu, "gelu", Function::kGeluTanh, Aux::kUnused, Vector::kUnused},
    {Epilogue::kGeluBias, "gelu_bias", Function::kGeluTanh, Aux::kUnused, Vector::kBias},
    {Epilogue::kGeluAux, "gelu_aux", Function::kGeluTanh, Aux::kWritten, Vector::kUnused},
    {Epilogue::kGeluAuxBias, "gelu_aux_bias", Function::kGeluTanh, Aux::kWritten, Vector::kBias},
    {Epilogue::kDrelu, "drelu", Function::kRelu, Aux::kRead, Vector::kUnused},
    {Epilogue::kDreluBgrad, "drelu_bgrad", Function::kRelu, Aux::kRead, Vector::kSumOfOutput},
    {Epilogue::kDgelu, "dgelu", Function::kGeluTanh, Aux::kRead, Vector::kUnused},
    {Epilogue::kDgeluBgrad, "dgelu_bgrad", Function::kGeluTanh, Aux::kRead, Vector::kSumOfOutput},
    {Epilogue::kBgradA, "bgrada", Function::kIdentity, Aux::kUnused, Vector::kSumOfA},
    {Epilogue::kBgradB, "bgradb", Function::kIdentity, Aux::kUnused, Vector::kSumOfB},
}};

// The table's row for a value; the row of "none" for a value that is not an epilogue.
constexpr const EpilogueInfo& info(Epilogue epilogue) {
  for (const auto& row : kEpilogues) {
    if (row.epilogue == epilogue) return row;
  }
  return kEpilogues[0];
}

// The epilogue made of these parts; "none" where cuBLASLt has no such combination.
constexpr Epilogue epilogue_of(Function function, Aux aux, Vector vector) {
  for (const auto& row : kEpilogues) {
    if (row.function == function && row.aux == aux && row.vector == vector) return row.epilogue;
  }
  return Epilogue::kNone;
}

// Bytes in one row of a ReLU mask: a bit for each column, in whole groups of 128.
template <typename Int>
Int mask_bytes(const Int& columns) {
  return (columns + 127) / 128 * 16;
}

}  // namespace ltmatmul::lt
