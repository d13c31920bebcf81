// Runs one case against the reference. Every failing test prints its command line.
#include <iostream>
#include <string>

#include "harness/check.h"

int main(int argc, char** argv) {
  std::string words;
  for (int i = 1; i < argc; ++i) words += harness::text(argv[i], " ");
  if (words.empty() || words.starts_with('-')) {
    std::cout
        << "usage: attention_case NAME=VALUE...\nExits with 0 if right, 1 if wrong, 2 on a bad word and 3 "
           "if the back end declines.\n\n"
        << harness::case_help();
    return words.empty() ? 2 : 0;
  }
  try {
    const harness::Case test = harness::parse_case(words);
    const harness::Verdict verdict = harness::check(harness::make_inputs(test));
    const bool declined = verdict.outcome == harness::Outcome::kDeclined;
    const bool failed = verdict.outcome == harness::Outcome::kFailed;
    const char* otherwise = declined ? "DECLINED " : "PASSED ";
    std::cout << harness::text(failed ? "FAILED " : otherwise, harness::to_words(test), "\n", verdict.report);
    return declined ? 3 : static_cast<int>(failed);
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 2;
  }
}
