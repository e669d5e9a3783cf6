// The CLI's reading and writing of text, which needs no server.
#include <map>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "client/cli/block_grid.h"
#include "client/cli/json.h"
#include "client/cli/notation.h"
#include "client/cli/one_line_request.h"
#include "client/cli/quantity.h"
#include "client/cli/rule_lookup.h"
#include "client/cli/terminal.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace shardplan::cli {
namespace {

using ::testing::HasSubstr;

template <typename Message>
Message FromJson(absl::string_view json) {
  Message message;
  EXPECT_EQ(ParseJson(
                json, [](size_t) { return "test"; }, message),
            absl::OkStatus());
  return message;
}

v1::ProcessMesh Mesh() { return *ParseMesh("dp=2,tp=4"); }

TEST(NotationTest, PrintsWhatItParses) {
  const struct {
    absl::string_view why, given, want;
  } kCases[] = {
      {"cuts", "64x8[dp,tp]", "64x8[dp,tp]"},
      {"no brackets mean no cuts", "64x8", "64x8[-,-]"},
      {"-1 is whole, as in JSON", "64x8[0,-1]", "64x8[dp,-]"},
      {"indices stand for names", "64x8[1,0]", "64x8[tp,dp]"},
      {"several cuts keep their order", "64[tp+dp]", "64[tp+dp]"},
      {"spaces are free", " 64 x 8 [ dp , - ]sum( tp ) ", "64x8[dp,-] sum(tp)"},
      {"partials are sorted", "8 max(tp) max(dp)", "8[-] max(dp,tp)"},
      {"two kinds", "8 avg(dp) sum(tp)", "8[-] sum(tp) avg(dp)"},
      {"unknown and empty sizes", "?x0x?[dp,-,-]", "?x0x?[dp,-,-]"},
      {"a dtype", "float8_e5m2:4", "float8_e5m2:4[-]"},
      {"the default dtype is not shown", "float32:4", "4[-]"},
      {"a scalar", "bool:scalar[] any(dp)", "bool:scalar any(dp)"},
      {"an absent operand", "absent", "absent"},
  };
  for (const auto& c : kCases) {
    SCOPED_TRACE(c.why);
    for (const absl::string_view text : {c.given, c.want}) {
      const auto tensor = ParseTensor(text, Mesh());
      ASSERT_TRUE(tensor.ok()) << tensor.status();
      EXPECT_EQ(FormatTensor(*tensor, Mesh()), c.want);
    }
  }
}

TEST(NotationTest, SaysWhereATensorIsWrong) {
  const struct {
    absl::string_view given;
    std::string want;
  } kCases[] = {
      {"", "column 1: expected a tensor"},
      {"64x-1", "column 4: expected a size, or ?"},
      {"99999999999999999999", "column 1: the number does not fit"},
      {"64x8[dp", "column 8: expected ',' or ']'"},
      {"64x8[dp,]", "column 9: expected a mesh dim"},
      {"64x8[dp]", "column 5: expected one entry per dim"},
      {"64x8[]", "column 5: expected one entry per dim"},
      {"64[pp]", "column 4: the mesh dp=2,tp=4 has no dim named pp"},
      {"64[4294967296]", "column 4: got mesh dim 4294967296"},
      {"64[-2]", "column 5: expected ',' or ']'"},
      {"64 mean(tp)", "column 4: expected the end, or a partial"},
      {"64 sum(tp", "column 10: expected ',' or ')'"},
      {"absent[dp]", "column 7: expected nothing after absent"},
  };
  for (const auto& c : kCases) {
    SCOPED_TRACE(c.given);
    EXPECT_THAT(ParseTensor(c.given, Mesh()).status().ToString(),
                HasSubstr(c.want));
  }
}

TEST(NotationTest, ParsesAnotherPlacementOfATensor) {
  const v1::TensorSpec tensor = *ParseTensor("float16:4x8[dp,-]", Mesh());
  const struct {
    std::string given, want;
  } kCases[] = {
      {"[-,tp+dp]", "float16:4x8[-,tp+dp]"},
      {"sum(tp)", "float16:4x8[-,-] sum(tp)"},
      {"4x8", "float16:4x8[-,-]"},
      {"float16:4x8[tp,-] max(dp)", "float16:4x8[tp,-] max(dp)"},
      {"8x4[-,-]", "got the shape 8x4, but the tensor's is 4x8"},
      {"scalar", "got the shape scalar, but the tensor's is 4x8"},
      {"int8:4x8", "got the dtype int8, but the tensor's is float16"},
      {"[dp]", "column 1: expected one entry per dim"},
      {" ", "expected a placement"},
  };
  for (const auto& c : kCases) {
    const auto placement = ParsePlacement(c.given, tensor, Mesh());
    EXPECT_THAT(placement.ok() ? FormatTensor(tensor, *placement, Mesh())
                               : placement.status().ToString(),
                HasSubstr(c.want));
  }
}

TEST(NotationTest, ParsesMeshes) {
  const struct {
    absl::string_view given, want;
  } kCases[] = {
      {"4x8", "4x8"},
      {"8", "8"},
      {"x=2, données=3", "x=2,données=3"},
      {"4,8", "'4,8', column 2: expected 'x' or the end"},
      {"é=4,tp", "'é=4,tp', column 7: expected '=' and a size"},
      {"dp=-4", "'dp=-4', column 4: expected a size"},
  };
  for (const auto& c : kCases) {
    const auto mesh = ParseMesh(c.given);
    EXPECT_EQ(
        mesh.ok() ? FormatMesh(*mesh) : std::string(mesh.status().message()),
        c.want);
  }
}

TEST(NotationTest, ShowsIndicesForNamesThatCannotBeTyped) {
  for (const char* name : {"0", "a,b", "-", "\x1b[2J", "\u009b"}) {
    v1::ProcessMesh mesh = Mesh();
    mesh.set_dim_names(1, name);
    EXPECT_EQ(FormatMesh(mesh), "2x4");
    EXPECT_EQ(FormatTensor(*ParseTensor("8[1]", mesh), mesh), "8[1]");
  }
}

TEST(OneLineRequestTest, ReadsAttributeValues) {
  const struct {
    std::string given, want;
  } kCases[] = {
      {"a=-1", R"({"a":-1})"},
      {"a=.5", R"({"a":0.5})"},
      {"a=1e18", R"({"a":1e+18})"},
      {"a=true", R"({"a":true})"},
      {"a=[0, -1]", R"({"a":[0,-1]})"},
      {"a=[]", R"({"a":[]})"},
      {"a=float16", R"({"a":"float16"})"},
      {"a=-inf", R"({"a":"-inf"})"},
      {"a=ij,jk=", R"({"a":"ij,jk="})"},
      {"a=", R"({"a":""})"},
      {R"(a="7")", R"({"a":"7"})"},
      {"a=9223372036854775807", R"({"a":9.2233720368547758e+18})"},
      {"a=9007199254740993", "9007199254740993 would be rounded"},
      {"a=[1 2]", "'a=[1 2]', column 6: Expected , or ]"},
      {"=1", "expected an attribute"},
  };
  for (const auto& c : kCases) {
    SCOPED_TRACE(c.given);
    const auto line = ParseOneLineRequest({"op", c.given}, Mesh());
    EXPECT_THAT(
        line.ok() ? ToJson(line->request.attrs()) : line.status().ToString(),
        HasSubstr(c.want));
  }
}

TEST(OperandNamesTest, NamesWhatTheCountSettles) {
  const struct {
    absl::string_view why, rule;
    std::vector<std::string> want;
  } kCases[] = {
      {"an optional one is left out",
       R"({"inputs": [{"name": "x"}, {"name": "y", "is_optional": true}]})",
       {"x"}},
      {"a list takes the rest",
       R"({"inputs": [{"name": "x", "is_list": true}, {"name": "g"}]})",
       {"x[0]", "x[1]", "g"}},
      {"two lists are ambiguous",
       R"({"inputs": [{"name": "s"}, {"name": "x", "is_list": true},
                      {"name": "y", "is_list": true}]})",
       {"s", "#1", "#2"}},
      {"a custom rule has no names", "{}", {"#0", "#1"}},
  };
  for (const auto& c : kCases) {
    SCOPED_TRACE(c.why);
    EXPECT_EQ(OperandNames(FromJson<Rule>(c.rule).inputs(), c.want.size()),
              c.want);
  }
}

TEST(TerminalTest, EscapesAllButPrintableUtf8) {
  const struct {
    absl::string_view why, given, want;
  } kCases[] = {
      {"any script passes", "é網🙂", "é網🙂"},
      {"controls", "a\x1b[2J\r\n\x7f", R"(a\x1b[2J\x0d\x0a\x7f)"},
      {"a C1 control", "\u009b", R"(\xc2\x9b)"},
      {"Latin-1", "caf\xe9 noir", R"(caf\xe9 noir)"},
      {"a character cut short", "\xe7\xb6", R"(\xe7\xb6)"},
      {"an overlong form", "\xc0\x9b", R"(\xc0\x9b)"},
      {"a line separator", "\u2028", R"(\xe2\x80\xa8)"},
      {"reversed text", "\u202ea\u202c", R"(\xe2\x80\xaea\xe2\x80\xac)"},
      {"a surrogate", "\xed\xa0\x80", R"(\xed\xa0\x80)"},
  };
  for (const auto& c : kCases) {
    SCOPED_TRACE(c.why);
    EXPECT_EQ(Printable(c.given), c.want);
  }
}

TEST(TerminalTest, DoesNotPadOtherRowsToALongCell) {
  const std::string name(200, 'n');
  EXPECT_EQ(FormatTable({{"ab", "1"}, {name, "2"}, {"c", "3"}}),
            "ab  1\n" + name + "  2\nc   3\n");
}

TEST(QuantityTest, ReadsUnits) {
  EXPECT_EQ(*ParseBytes("80GB"), 80e9);
  EXPECT_EQ(*ParseBytes(" 1.5 GiB "), 3 << 29);
  EXPECT_EQ(*ParseBytesPerSecond("5e+1GB/s"), 50e9);
  EXPECT_EQ(*ParseFlops("700T"), 700e12);
  EXPECT_EQ(*ParseFlops("7e14"), 700e12);
  EXPECT_EQ(*ParseFlops("1e6"), 1e6);
  EXPECT_EQ(*ParseGap("0.5%"), 0.005);
  EXPECT_EQ(*ParseGap("0.005"), 0.005);
  EXPECT_DOUBLE_EQ(*ParseSeconds("20us"), 20e-6);
  EXPECT_EQ(*ParseSeconds("0s"), 0);
  for (const char* text : {"", "80", "GB", "80Gb", "80GB/s", "0GB", "-1GB",
                           "nanGB", "infGB", "1e308TB", "1e999B", "1,5GB"}) {
    EXPECT_FALSE(ParseBytes(text).ok()) << text;
  }
}

TEST(QuantityTest, WritesThreeDigits) {
  EXPECT_EQ(FormatBytes(0), "0");
  EXPECT_EQ(FormatBytes(12), "12 B");
  EXPECT_EQ(FormatBytes(1.5), "1.50 B");
  EXPECT_EQ(FormatBytes(9996), "10.0 kB");
  EXPECT_EQ(FormatBytes(999'700), "1.00 MB");
  EXPECT_EQ(FormatBytes(4e15), "4000 TB");
  EXPECT_EQ(FormatSeconds(0.61249), "612 ms");
  EXPECT_EQ(FormatSeconds(20e-6), "20.0 us");
}

TEST(BlockGridTest, FitsALargeMeshInATerminal) {
  std::vector<Block> blocks;
  for (int64_t row = 0; row < 64; ++row) {
    for (int64_t column = 0; column < 64; ++column) {
      blocks.push_back({64 * row + column, {{row, 1}, {column, 1}}});
    }
  }
  const std::vector<std::string> lines =
      absl::StrSplit(DrawBlocks(blocks), '\n', absl::SkipEmpty());
  ASSERT_EQ(lines.size(), 34);
  for (const std::string& line : lines) EXPECT_LE(line.size(), 100);
  EXPECT_THAT(lines[30], testing::StartsWith("    ... | ..."));
  EXPECT_THAT(lines[32], testing::StartsWith("  63:64 | 4032 | 4033 |"));
  EXPECT_THAT(lines[32], testing::EndsWith("| ... | 4095  |"));
}

TEST(BlockGridTest, CountsHoldersThatDoNotFitACell) {
  std::vector<Block> blocks;
  for (int64_t i = 1; i <= 20; ++i) blocks.push_back({i * i, {{0, -1}}});
  EXPECT_EQ(DrawBlocks(blocks),
            "    :\n"
            "  +---------------+\n"
            "  | 1 and 19 more |\n"
            "  +---------------+\n");
}

}  // namespace
}  // namespace shardplan::cli
