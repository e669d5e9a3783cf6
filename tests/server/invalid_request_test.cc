// Requests that parse but make no sense. Each is also sent inside a batch.
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "tests/server/support/messages.h"
#include "tests/server/support/server_fixture.h"

namespace shardplan {
namespace {

struct Refusal {
  std::string why, given, field, detail;
};

class InvalidRequestTest : public ServerFixture {
 protected:
  // Each request is a case's text between `before` and `after`. The error is
  // about `parent` followed by the case's field.
  void ExpectInvalid(absl::Span<const Refusal> cases,
                     absl::string_view before = "",
                     absl::string_view after = "",
                     absl::string_view parent = "") const {
    for (const Refusal& c : cases) {
      SCOPED_TRACE(c.why);
      ExpectRefused(InferBytes(absl::StrCat(before, c.given, after)),
                    absl::StatusCode::kInvalidArgument,
                    absl::StrCat(parent, c.field), c.detail);
    }
  }
};

std::string Attr(absl::string_view name, absl::string_view value) {
  return absl::StrCat(" fields { key: '", name, "' value { ", value, " } }");
}

std::string Ints(std::initializer_list<double> numbers) {
  std::string text = "list_value {";
  for (const double number : numbers) {
    absl::StrAppend(&text, " values { number_value: ", number, " }");
  }
  return text + " }";
}

// `op` on one 4x6 tensor.
std::string Unary(absl::string_view op, absl::string_view attrs) {
  return absl::StrCat("op: '", op, "' inputs { shape: [4, 6] } attrs {", attrs,
                      "}");
}

TEST_F(InvalidRequestTest, Meshes) {
  ExpectInvalid(
      {
          {"no dims", "", "shape", "at least 1"},
          {"an empty dim", "shape: [2, 0]", "shape[1]", "got 0"},
          {"an unknown size", "shape: -1", "shape[0]", "got -1"},
          {"a product that wraps to 0", "shape: [4294967296, 4294967296]",
           "shape", "max_processes"},
          {"too few ids", "shape: 3 process_ids: [0, 1]", "process_ids",
           "3 processes"},
          {"a negative id", "shape: 2 process_ids: [0, -1]", "process_ids[1]",
           "got -1"},
          {"an id twice", "shape: 3 process_ids: [5, 1, 5]", "process_ids",
           "5 twice"},
          {"too few names", "shape: [2, 2] dim_names: 'dp'", "dim_names",
           "2 dims"},
          {"a name twice", "shape: [2, 2] dim_names: ['dp', 'dp']",
           "dim_names[1]", "'dp'"},
          {"an empty name", "shape: 2 dim_names: ''", "dim_names[0]", "empty"},
      },
      "op: 'relu' inputs {} process_mesh {", "}", "process_mesh.");
  ExpectRefused(FromText<v1::InferSpmdRequest>("op: 'relu' inputs {}")
                    .SerializeAsString(),
                absl::StatusCode::kInvalidArgument, "process_mesh.shape",
                "no dims");
}

TEST_F(InvalidRequestTest, Tensors) {
  const Refusal kCases[] = {
      {"a negative size", "shape: [4, -2]", "shape[1]", "got -2"},
      {"the least size", "shape: -9223372036854775808", "shape[0]",
       "got -9223372036854775808"},
      {"a product that wraps to 0", "shape: [4294967296, 4294967296]", "shape",
       "max_tensor_elements"},
      {"an overflow behind a 0", "shape: [0, 4294967296, 4294967296]", "shape",
       "max_tensor_elements"},
      {"an unknown dtype", "dtype: 'float33'", "dtype", "bfloat16"},
      {"a dtype in capitals", "dtype: 'FLOAT32'", "dtype", "'FLOAT32'"},
      {"absent with a shape", "absent: true shape: 4", "absent", "shape"},
      {"absent with a placement", "absent: true dist_attr { partial {} }",
       "absent", "placement"},
      {"AVG of integers",
       "dtype: 'int32' dist_attr { partial { reduce: AVG } }",
       "dist_attr.partial[0].reduce", "floating"},
  };
  ExpectInvalid(kCases, "op: 'add' inputs {} inputs {", "}", "inputs[1].");
  ExpectInvalid(kCases, "op: 'relu' direction: REVERSE inputs {} outputs {",
                "}", "outputs[0].");
}

TEST_F(InvalidRequestTest, Placements) {
  ExpectInvalid(
      {
          {"a short mapping", "dims_mapping: 0", "dims_mapping", "rank 2"},
          {"a long mapping", "multi_dims_mapping: [{}, {}, {}]",
           "multi_dims_mapping", "rank 2"},
          {"both mappings", "dims_mapping: [0, 1] multi_dims_mapping: [{}, {}]",
           "multi_dims_mapping", "only one"},
          {"a mesh dim past the mesh", "dims_mapping: [0, 2]",
           "dims_mapping[1]", "got mesh dim 2, but the mesh has 2 dims"},
          {"a negative mesh dim", "dims_mapping: [-2, 0]", "dims_mapping[0]",
           "-2"},
          {"-1 among several cuts", "multi_dims_mapping: [{}, {mesh_dims: -1}]",
           "multi_dims_mapping[1].mesh_dims[0]", "-1"},
          {"a mesh dim on two dims", "dims_mapping: [1, 1]", "dims_mapping[1]",
           "twice"},
          {"a mesh dim twice on one dim",
           "multi_dims_mapping: [{mesh_dims: [0, 0]}, {}]",
           "multi_dims_mapping[0].mesh_dims[1]", "twice"},
          {"cut and partial at once", "dims_mapping: [0, -1] partial {}",
           "partial[0].mesh_dim", "twice"},
          {"partial twice", "partial: [{}, {}]", "partial[1].mesh_dim",
           "twice"},
          {"partial past the mesh", "partial { mesh_dim: 2147483647 }",
           "partial[0].mesh_dim", "2 dims"},
          {"mixed kinds", "partial: [{}, {mesh_dim: 1 reduce: MAX}]",
           "partial[1].reduce", "MAX beside SUM"},
          {"ANY of floats", "partial { reduce: ANY }", "partial[0].reduce",
           "bool"},
          {"ALL of floats", "partial { reduce: ALL }", "partial[0].reduce",
           "bool"},
          {"an unknown kind", "partial { reduce: 8 }", "partial[0].reduce",
           "got 8"},
          {"a negative kind", "partial { reduce: -1 }", "partial[0].reduce",
           "got -1"},
      },
      "op: 'relu' inputs { shape: [4, 6] dist_attr {", "} }",
      "inputs[0].dist_attr.");
}

TEST_F(InvalidRequestTest, Operands) {
  ExpectInvalid({
      {"no op", "inputs {}", "op", "required"},
      {"too few", "op: 'add' inputs {}", "inputs", "(x, y)"},
      {"too many", "op: 'relu' inputs: [{}, {}]", "inputs", "got 2"},
      {"an empty list", "op: 'concat'", "inputs", "got 0"},
      {"a required one absent", "op: 'add' inputs: [{}, {absent: true}]",
       "inputs[1]", "needs its y"},
      {"the wrong rank", "op: 'matmul' inputs: [{}, {shape: 4}]",
       "inputs[0].shape", "rank"},
      {"a contraction of unequal sizes",
       "op: 'matmul' inputs: [{shape: [4, 6]}, {shape: [5, 4]}]",
       "inputs[1].shape", "[5, 4]"},
      {"shapes that do not broadcast",
       "op: 'add' inputs: [{shape: 4}, {shape: 3}]", "inputs[1].shape", "[3]"},
      {"REVERSE without outputs", "op: 'relu' direction: REVERSE inputs {}",
       "outputs", "REVERSE"},
      {"an output of the wrong shape",
       "op: 'relu' direction: REVERSE inputs { shape: 4 } outputs { shape: 5 }",
       "outputs[0].shape", "[4]"},
      {"too many outputs", "op: 'relu' inputs {} outputs: [{}, {}]",
       "outputs[1]", "has 1"},
      {"an unknown direction", "op: 'relu' inputs {} direction: 3", "direction",
       "got 3"},
      {"a negative direction", "op: 'relu' inputs {} direction: -1",
       "direction", "got -1"},
      {"an output whose size overflows",
       "op: 'add' inputs: [{shape: [4294967296, 1]}, {shape: 4294967296}]",
       "outputs[0].shape", "max_tensor_elements"},
      {"a sum of sizes that overflows",
       "op: 'concat'" + Repeat(" inputs { shape: 4611686018427387904 }", 4),
       "outputs[0].shape", "max_tensor_elements"},
  });
}

TEST_F(InvalidRequestTest, Attrs) {
  const auto softmax = [](absl::string_view axis) {
    return Unary("softmax", Attr("axis", axis));
  };
  const auto sum = [](absl::string_view axis) {
    return Unary("sum", Attr("axis", axis));
  };
  const auto reshape = [](std::initializer_list<double> shape) {
    return Unary("reshape", Attr("shape", Ints(shape)));
  };
  ExpectInvalid({
      {"a required one missing", Unary("reshape", ""), "attrs.shape",
       "got nothing"},
      {"an unknown name", Unary("sum", Attr("axes", Ints({0}))), "attrs",
       "'axes', but sum takes axis"},
      {"both spellings",
       Unary("reduce_sum", Attr("axis", Ints({0})) + Attr("dim", Ints({0}))),
       "attrs", "both axis and dim"},
      {"an axis past the rank", softmax("number_value: 2"), "attrs.axis",
       "-2 to 1"},
      {"an axis below the rank", sum(Ints({-3})), "attrs.axis", "-2 to 1"},
      {"an axis that saturates", softmax("number_value: -1e300"), "attrs.axis",
       "-9223372036854775808"},
      {"an axis twice", sum(Ints({1, -1})), "attrs.axis", "twice"},
      {"two -1 in a reshape", reshape({-1, -1}), "attrs.shape", "one -1"},
      {"a reshape that loses elements", reshape({5, 5}), "attrs.shape",
       "as many elements"},
      {"a reshape that overflows", reshape({1e18, 1e18, -1}), "attrs.shape",
       "as many elements"},
      {"a fraction for an int", softmax("number_value: 0.5"), "attrs.axis",
       "type int"},
      {"infinity for an int", softmax("number_value: inf"), "attrs.axis",
       "type int"},
      {"text for an int", softmax("string_value: '1'"), "attrs.axis", "'1'"},
      {"a bool for an int", softmax("bool_value: true"), "attrs.axis", "true"},
      {"a number for a bool", Unary("sum", Attr("keepdim", "number_value: 1")),
       "attrs.keepdim", "type bool"},
      {"NaN for a float", Unary("elu", Attr("alpha", "number_value: nan")),
       "attrs.alpha", "nan"},
      {"an unknown dtype", Unary("cast", Attr("dtype", "string_value: 'i4'")),
       "attrs.dtype", "int32"},
      {"text that is none of the choices",
       Unary("dropout", Attr("mode", "string_value: 'up'")), "attrs.mode",
       "upscale_in_train"},
      {"null", softmax("null_value: NULL_VALUE"), "attrs['axis']", "null"},
      {"an unknown kind of null", softmax("null_value: 7"), "attrs['axis']",
       "null"},
      {"no value", softmax(""), "attrs['axis']", "null"},
      {"an object", softmax("struct_value {}"), "attrs['axis']", "an object"},
      {"a fraction in a list", sum(Ints({0, 1.5})), "attrs['axis'][1]", "1.5"},
      {"a list in a list", sum("list_value { values { list_value {} } }"),
       "attrs['axis'][0]", "a list"},
  });
}

TEST_F(InvalidRequestTest, CustomRules) {
  ExpectInvalid(
      {
          {"no name", "signature: 'a -> a'", "op", "''"},
          {"a built-in name", "op: 'relu' signature: 'a -> a'", "op",
           "built-in"},
          {"a name twice", "op: 'f' signature: 'a -> a'", "op", "twice"},
          {"no arrow", "op: 'g' signature: 'a b'", "signature", "column 4"},
          {"an open bracket", "op: 'g' signature: '(a b -> a'", "signature",
           "')'"},
          {"a size of no factor",
           "op: 'g' signature: 'a -> a' sizes { key: 'z' value: 2 }", "sizes",
           "'z'"},
          {"a negative size",
           "op: 'g' signature: 'a -> a' sizes { key: 'a' value: -2 }",
           "sizes['a']", "got -2"},
          {"no such whole factor", "op: 'g' signature: 'a -> a' whole: 'z'",
           "whole", "'z'"},
          {"no such summed factor", "op: 'g' signature: 'a -> a' summed: 'z'",
           "summed", "'z'"},
      },
      "op: 'f' inputs { shape: 4 } custom_rules { op: 'f' signature: 'a -> a' "
      "} custom_rules {",
      "}", "custom_rules[1].");
  ExpectInvalid(
      {
          {"a size that nothing settles", "signature: '(a b) -> a b'",
           "custom_rules", "factor 'a'"},
          {"a shape that does not fit", "signature: 'a b -> a'",
           "inputs[0].shape", "rank 2"},
      },
      "op: 'f' inputs { shape: 4 } custom_rules { op: 'f' ", "}");
}

TEST_F(InvalidRequestTest, UnknownOpIsNotFoundAndOffersNearNames) {
  ExpectRefused(InferBytes("op: 'matmull'"), absl::StatusCode::kNotFound, "op",
                "the nearest are matmul,");
}

// gRPC clients replace a status whose message passes 8 KiB, percent-encoded,
// with RESOURCE_EXHAUSTED. So the right code shows that the message is short.
TEST_F(InvalidRequestTest, GiantTextStaysOutOfTheMessage) {
  const std::string giant = Repeat("é%", 20'000);
  const std::string quoted = absl::StrCat("'", giant, "'");
  ExpectRefused(InferBytes("op: " + quoted), absl::StatusCode::kNotFound, "op",
                "...'");
  ExpectInvalid({
      {"a dtype", "op: 'relu' inputs { dtype: " + quoted + "}",
       "inputs[0].dtype", "...'"},
      {"a mesh dim's name",
       absl::StrCat("op: 'relu' process_mesh { shape: [1, 1] dim_names: [",
                    quoted, ",", quoted, "] }"),
       "process_mesh.dim_names[1]", "...'"},
      {"an attribute's name", Unary("relu", Attr(giant, "bool_value: true")),
       "attrs", "...'"},
      {"an attribute's text",
       Unary("cast", Attr("dtype", "string_value: " + quoted)), "attrs.dtype",
       "...'"},
      {"an equation",
       Unary("einsum", Attr("equation", "string_value: " + quoted)),
       "attrs.equation", "...'"},
      {"an attribute's list",
       Unary("transpose",
             Attr("perm", "list_value {" +
                              Repeat("values { number_value: 1e18 }", 2000) +
                              "}")),
       "attrs.perm", "...]"},
      {"a custom op's name", "custom_rules { op: " + quoted + "}",
       "custom_rules[0].op", "...'"},
      {"a custom factor's name",
       "custom_rules { op: 'f' signature: 'a -> a' whole: " + quoted + "}",
       "custom_rules[0].whole", "...'"},
      {"a custom op's operands",
       "op: 'f' custom_rules { op: 'f' signature: '" + Repeat("a,", 3000) +
           "a -> a' }",
       "inputs", "more"},
  });
}

}  // namespace
}  // namespace shardplan
