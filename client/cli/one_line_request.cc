#include "client/cli/one_line_request.h"

#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "client/cli/json.h"
#include "client/cli/notation.h"
#include "client/cli/rule_lookup.h"
#include "client/cli/slips.h"
#include "client/cli/terminal.h"
#include "core/base/status_macros.h"

namespace shardplan::cli {
namespace {

using google::protobuf::Value;

// The value of NAME=VALUE, which starts at `start`: a number, JSON, or else a
// string that needs no quotes, such as float16, inf or ij,jk->ik.
absl::StatusOr<Value> ParseAttrValue(absl::string_view argument, size_t start) {
  const absl::string_view text = argument.substr(start);
  Value value;
  int64_t integer = 0;
  double number = 0;
  if (text == "true" || text == "false" || text.find_first_of("[{\"") == 0 ||
      absl::SimpleAtoi(text, &integer)) {
    const auto where = [&](size_t offset) {
      return ArgumentPosition(argument, start + offset);
    };
    RETURN_IF_ERROR(ParseJson(text, where, value));
  } else if (absl::SimpleAtod(text, &number) && std::isfinite(number)) {
    value.set_number_value(number);
  } else {
    value.set_string_value(std::string{text});
  }
  return value;
}

absl::Status AddAttr(absl::string_view argument,
                     google::protobuf::Struct& attrs) {
  const auto error = [&](absl::string_view message) {
    return At(ArgumentPosition(argument, 0),
              absl::InvalidArgumentError(message));
  };
  const std::string name(argument.substr(0, argument.find('=')));
  if (!IsName(name)) return error("expected an attribute, such as axis=-1");
  if (attrs.fields().contains(name)) {
    return error(absl::StrCat(name, " is given twice"));
  }
  ASSIGN_OR_RETURN((*attrs.mutable_fields())[name],
                   ParseAttrValue(argument, name.size() + 1));
  return absl::OkStatus();
}

// Lets axis=-1 stand for axis=[-1] where `rule` takes a list.
void WrapLoneNumbers(const v1::ListRulesResponse::Rule& rule,
                     v1::InferSpmdRequest& request) {
  for (auto& [name, value] : *request.mutable_attrs()->mutable_fields()) {
    for (const v1::ListRulesResponse::Attr& attr : rule.attrs()) {
      const bool named = attr.name() == name || attr.alias() == name;
      if (named && attr.type() == "int[]" && value.has_number_value()) {
        const double number = value.number_value();
        value.mutable_list_value()->add_values()->set_number_value(number);
      }
    }
  }
}

}  // namespace

absl::StatusOr<OneLineRequest> ParseOneLineRequest(
    absl::Span<const std::string> arguments, const v1::ProcessMesh& mesh) {
  OneLineRequest line;
  v1::InferSpmdRequest& request = line.request;
  request.set_op(arguments[0]);
  *request.mutable_process_mesh() = mesh;
  bool in_outputs = false;
  for (const std::string& argument : arguments.subspan(1)) {
    if (argument == "outputs" && !in_outputs) {
      in_outputs = true;
    } else if (absl::StrContains(argument, '=')) {
      RETURN_IF_ERROR(AddAttr(argument, *request.mutable_attrs()));
    } else {
      v1::TensorSpec& operand =
          in_outputs ? *request.add_outputs() : *request.add_inputs();
      ASSIGN_OR_RETURN(operand, ParseTensor(argument, mesh));
      (in_outputs ? line.outputs : line.inputs).push_back(argument);
    }
  }
  return line;
}

absl::StatusOr<OneLineRequest> ReadOneLineRequest(
    absl::Span<const std::string> arguments, absl::string_view mesh_text,
    bool reverse, const v1::ListRulesResponse& rules) {
  ASSIGN_OR_RETURN(const v1::ProcessMesh mesh, ParseMesh(mesh_text));
  ASSIGN_OR_RETURN(OneLineRequest line, ParseOneLineRequest(arguments, mesh));
  if (reverse) {
    if (line.outputs.empty()) {
      return absl::InvalidArgumentError(
          "--reverse needs the outputs: end with `outputs TENSOR...`");
    }
    line.request.set_direction(v1::InferSpmdRequest::REVERSE);
  }
  RETURN_IF_ERROR(BlameArgument(line, CheckSlips(line.request)));
  if (const Rule* rule = FindRule(rules, line.request.op())) {
    WrapLoneNumbers(*rule, line.request);
  }
  return line;
}

absl::Status BlameArgument(const OneLineRequest& line,
                           const absl::Status& error) {
  const absl::string_view message =
      absl::StripPrefix(error.message(), "request.");
  for (const auto& [field, arguments] : {std::pair("inputs", &line.inputs),
                                         std::pair("outputs", &line.outputs)}) {
    for (size_t i = 0; i < arguments->size(); ++i) {
      if (absl::StartsWith(message, absl::StrCat(field, "[", i, "]"))) {
        return At(absl::StrCat("'", (*arguments)[i], "'"), error);
      }
    }
  }
  return error;
}

}  // namespace shardplan::cli
