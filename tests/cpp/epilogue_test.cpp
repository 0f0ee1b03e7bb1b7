#include "lt/epilogue.h"

#include <gtest/gtest.h>

#include <map>
#include <string>

#include "problems.h"

namespace ltmatmul::lt {
namespace {

TEST(Epilogues, NamesAndValuesAreThoseOfTheLibrary) {
  const std::map<std::string_view, int64_t> library{
      {"none", CUBLASLT_EPILOGUE_DEFAULT},      {"bias", CUBLASLT_EPILOGUE_BIAS},
      {"relu", CUBLASLT_EPILOGUE_RELU},         {"relu_bias", CUBLASLT_EPILOGUE_RELU_BIAS},
      {"relu_aux", CUBLASLT_EPILOGUE_RELU_AUX}, {"relu_aux_bias", CUBLASLT_EPILOGUE_RELU_AUX_BIAS},
      {"gelu", CUBLASLT_EPILOGUE_GELU},         {"gelu_bias", CUBLASLT_EPILOGUE_GELU_BIAS},
      {"gelu_aux", CUBLASLT_EPILOGUE_GELU_AUX}, {"gelu_aux_bias", CUBLASLT_EPILOGUE_GELU_AUX_BIAS},
      {"drelu", CUBLASLT_EPILOGUE_DRELU},       {"drelu_bgrad", CUBLASLT_EPILOGUE_DRELU_BGRAD},
      {"dgelu", CUBLASLT_EPILOGUE_DGELU},       {"dgelu_bgrad", CUBLASLT_EPILOGUE_DGELU_BGRAD},
      {"bgrada", CUBLASLT_EPILOGUE_BGRADA},     {"bgradb", CUBLASLT_EPILOGUE_BGRADB},
  };
  std::map<std::string_view, int64_t> ours;
  for (const auto& row : kEpilogues) ours[row.name] = static_cast<int64_t>(row.epilogue);
  EXPECT_EQ(ours, library);
}

TEST(Epilogues, PartsAgreeWithTheName) {
  for (const auto& row : kEpilogues) {
    SCOPED_TRACE(std::string(row.name));
    const auto has = [&](std::string_view part) {
      return row.name.find(part) != std::string_view::npos;
    };
    const bool is_derivative = row.name.starts_with('d');
    EXPECT_EQ(row.function == Function::kRelu, has("relu"));
    EXPECT_EQ(row.function == Function::kGeluTanh, has("gelu"));
    EXPECT_EQ(row.aux == Aux::kWritten, has("aux"));
    EXPECT_EQ(row.aux == Aux::kRead, is_derivative);
    EXPECT_EQ(row.vector == Vector::kSumOfA, has("bgrada"));
    EXPECT_EQ(row.vector == Vector::kSumOfB, has("bgradb"));
    EXPECT_EQ(row.adds_bias(), has("bias"));
    EXPECT_EQ(row.writes_sum(), has("bgrad"));
    EXPECT_EQ(row.is_forward(), !is_derivative && !has("bgrad"));
    EXPECT_EQ(row.has_mask(), has("relu_aux") || has("drelu"));
  }
}

TEST(Epilogues, AreFoundByValueAndByParts) {
  for (const auto& row : kEpilogues) {
    EXPECT_EQ(info(row.epilogue).name, row.name);
    EXPECT_EQ(epilogue_of(row.function, row.aux, row.vector), row.epilogue) << row.name;
  }
  EXPECT_EQ(epilogue_of(Function::kRelu, Aux::kRead, Vector::kBias), Epilogue::kNone);
}

TEST(Epilogues, MaskRowsAreWholeGroupsOf128Bits) {
  EXPECT_EQ(mask_bytes(0), 0);
  EXPECT_EQ(mask_bytes(1), 16);
  EXPECT_EQ(mask_bytes(128), 16);
  EXPECT_EQ(mask_bytes(129), 32);
}

}  // namespace
}  // namespace ltmatmul::lt
