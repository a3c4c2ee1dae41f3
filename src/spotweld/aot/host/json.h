// Reads JSON: the package's descriptions, and the headers of safetensors files.
#pragma once

#include <charconv>
#include <string_view>

#include "program.h"

namespace spotweld {

class Json {
 public:
  enum Kind { LITERAL, INTEGER, TEXT, LIST, OBJECT };
  Kind kind = LITERAL;
  i64 number = 0;  // of an integer, or 1 for `true`
  std::string text, key;
  std::vector<Json> items;

  static Json parse(std::string_view source) {
    Json value(source, 0);
    if (skip_space(source), !source.empty()) malformed();
    return value;
  }

  const Json* find(std::string_view name) const {
    for (const Json& item : items)
      if (item.key == name) return &item;
    return nullptr;
  }

  const Json& operator[](const char* name) const {
    if (const Json* const found = find(name)) return *found;
    throw Error(std::string("it has no field \"") + name + "\"");
  }

  // A field that may be absent, and is then empty.
  const Json& optional(std::string_view name) const {
    static const Json nothing;
    const Json* const found = find(name);
    return found ? *found : nothing;
  }

  const Json& at(size_t index) const {
    if (index >= items.size()) throw Error("a list in it is too short");
    return items[index];
  }

  i64 integer() const {
    if (kind != INTEGER) throw Error("it has something else where an integer belongs");
    return number;
  }

  Words words() const {
    Words all;
    for (const Json& item : items) all.push_back(item.integer());
    return all;
  }

  Json() = default;

 private:
  using Rest = std::string_view;
  static constexpr int DEEPEST = 200;

  [[noreturn]] static void malformed() { throw Error("it is not valid JSON"); }

  static void skip_space(Rest& rest) {
    rest.remove_prefix(std::min(rest.find_first_not_of(" \t\r\n"), rest.size()));
  }

  static bool take(Rest& rest, char wanted) {
    if (skip_space(rest), rest.empty() || rest[0] != wanted) return false;
    return rest.remove_prefix(1), true;
  }

  static char next(Rest& rest) {
    if (rest.empty()) malformed();
    const char first = rest[0];
    return rest.remove_prefix(1), first;
  }

  static unsigned code_unit(Rest& rest) {
    const char digits[] = {next(rest), next(rest), next(rest), next(rest)};
    unsigned unit = 0;
    if (std::from_chars(digits, digits + 4, unit, 16).ptr != digits + 4) malformed();
    return unit;
  }

  static void append_escaped(Rest& rest, std::string& text) {
    const char letter = next(rest);
    if (const size_t at = Rest("\"\\/bfnrt").find(letter); at != Rest::npos)
      return text.push_back("\"\\/\b\f\n\r\t"[at]);
    if (letter != 'u') malformed();
    unsigned point = code_unit(rest);
    if (point >> 10 == 0x36 && rest.substr(0, 2) == "\\u")  // a surrogate pair
      rest.remove_prefix(2), point = 0x10000 + ((point & 0x3ff) << 10 | (code_unit(rest) & 0x3ff));
    const int more = (point > 0x7f) + (point > 0x7ff) + (point > 0xffff);
    text.push_back(char((more ? 0xff80 >> more : 0) | point >> 6 * more));
    for (int n = more; n--;) text.push_back(char(0x80 | (point >> 6 * n & 0x3f)));
  }

  static std::string string(Rest& rest) {
    std::string text;
    if (!take(rest, '"')) malformed();
    for (char letter; (letter = next(rest)) != '"';)
      letter == '\\' ? append_escaped(rest, text) : text.push_back(letter);
    return text;
  }

  Json(Rest& rest, int depth) {
    if (skip_space(rest), rest.empty() || depth > DEEPEST) malformed();
    if (rest[0] == '"') {
      kind = TEXT, text = string(rest);
    } else if (rest[0] == '[' || rest[0] == '{') {
      kind = next(rest) == '[' ? LIST : OBJECT;
      while (!take(rest, kind == LIST ? ']' : '}')) {
        if (!items.empty() && !take(rest, ',')) malformed();
        std::string name = kind == OBJECT ? string(rest) : "";
        if (kind == OBJECT && !take(rest, ':')) malformed();
        items.push_back(Json(rest, depth + 1));
        items.back().key = std::move(name);
      }
    } else {
      const Rest word = rest.substr(0, rest.find_first_of(",]} \t\r\n"));
      if (word.empty()) malformed();
      const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), number);
      if (error == std::errc() && end == word.data() + word.size()) kind = INTEGER;
      else number = word == "true";
      rest.remove_prefix(word.size());
    }
  }
};

}  // namespace spotweld
