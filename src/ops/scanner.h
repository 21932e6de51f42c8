// Reads the tokens of one line of graph text, and reports errors with the line's number.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "support/error.h"

namespace ferrule::ops {

/// An error that names its line of graph text.
class MalformedLine : public InvalidInput {
 public:
  MalformedLine(int line, std::string_view problem)
      : InvalidInput(concat("graph text, line ", line, ": ", problem)) {}
};

/// Runs `action`, and names the line in its errors, such as the overflow of a size.
template <typename Action>
void onLine(int line, const Action& action) {
  try {
    action();
  } catch (const MalformedLine&) {
    throw;
  } catch (const InvalidInput& error) {
    throw MalformedLine(line, error.what());
  }
}

/// Every method first skips spaces. Those that find something else than they need throw.
class Scanner {
 public:
  Scanner(std::string_view text, int line) : rest_(text), line_(line) {}

  int line() const { return line_; }
  [[noreturn]] void fail(std::string_view problem) const { throw MalformedLine(line_, problem); }

  bool atEnd();
  void expectEnd();
  bool startsWith(std::string_view punctuation);
  bool accept(std::string_view punctuation);
  void expect(std::string_view punctuation);
  bool acceptWord(std::string_view word);
  void expectWord(std::string_view word);

  /// Letters, digits, underscores and dots. `what` describes it in an error.
  std::string_view word(std::string_view what);
  std::string quoted();
  /// Whether a digit comes next, or a minus sign and a digit.
  bool atInteger();
  int64_t integer();
  /// Consumes a number only if it is written as a float.
  std::optional<double> acceptFloat();

 private:
  void skipSpaces();
  std::string_view peekWord();
  [[noreturn]] void expected(std::string_view what) const;

  std::string_view rest_;
  int line_;
};

}  // namespace ferrule::ops
