      << setup_steps["cache/save"] | indent(6) >>

      # Also after a failure, so that a rerun continues these trials and does not draw again.
      - uses: actions/cache/save@<< actions["cache"] >>
        if: always()
        with:
          path: ${{ runner.temp }}/capkit-trials
          key: << cache >>-${{ github.run_id }}-${{ github.run_attempt }}
