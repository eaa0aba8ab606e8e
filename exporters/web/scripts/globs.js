// Globs of run names, as the daemon reads them.

export const isGlob = (text) => /[*?[]/.test(text);

/** The glob that matches just this name. */
export const literally = (name) => name.replace(/[*?[]/g, "[$&]");

/** Gives a test of whole names. It is no single pattern, which a few stars could make take for ever. */
export function matcher(glob) {
  const tests = (glob.match(/\[(?:!.|[^!])[^\]]*\]|./gsu) ?? []).map(testOf);
  return (name) => {
    const letters = [...name];
    let [place, at, star] = [0, 0, null];
    while (at < letters.length) {
      if (tests[place] === null) star = { place: ++place, at };
      else if (tests[place]?.(letters[at])) [place, at] = [place + 1, at + 1];
      else if (star) [place, at] = [star.place, ++star.at];
      else return false;
    }
    return tests.slice(place).every((test) => test === null);
  };
}

/** Null for a star. */
function testOf(token) {
  if (token === "*") return null;
  if (token === "?") return () => true;
  if (!token.endsWith("]") || token === "]") return (letter) => letter === token;
  const isNegated = token[1] === "!";
  const ranges = [...token.slice(isNegated ? 2 : 1, -1).matchAll(/(.)(?:-(.))?/gsu)];
  return (letter) => ranges.some(([, from, to = from]) => from <= letter && letter <= to) !== isNegated;
}
